//! One file for each command, with its options and its help.

mod doctor;
mod erase;
mod forget;
mod keys;
mod list;
mod resume;
mod schema;
mod settle;
mod show;

pub use self::{
    doctor::Doctor, erase::Erase, forget::Forget, keys::Keys, list::List, resume::Resume,
    schema::Schema, settle::Settle, show::Show,
};
