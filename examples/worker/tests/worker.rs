//! The example mails each invoice once.

use std::process::Command;

use idem_tests::process::output_of;

#[test]
fn a_redelivery_is_replayed_and_a_failure_is_retried() {
    let expected = [
        "m1: not done, so it goes back on the queue",
        "m2: sent mail 1 for invoice 2",
        "m2: already done as mail 1 for invoice 2",
        "m2: set aside as key_reused",
        "m1: sent mail 2 for invoice 1",
    ];
    assert_eq!(
        output_of(&mut Command::new(env!("CARGO_BIN_EXE_worker"))).lines().collect::<Vec<_>>(),
        expected
    );
}
