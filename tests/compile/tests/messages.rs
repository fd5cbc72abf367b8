//! One mistake gives one error, on the offending token, with the fix in the message.

#[test]
fn each_message_is_as_recorded() {
    trybuild::TestCases::new().compile_fail("tests/fail/*.rs");
}
