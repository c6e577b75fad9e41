//! A file for each command, with the flags that only it has.

pub mod admin;
mod answer;
pub mod bench;
pub mod chat;
pub mod doctor;
pub mod manual;
pub mod run;
pub mod serve;
