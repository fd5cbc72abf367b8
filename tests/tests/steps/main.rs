//! Steps: an operation with several effects resumes after the last one that finished.

mod costs;
mod doors;
mod faults;
mod formats;
mod futures;
mod keyless;
mod kit;
mod meanings;
mod paths;
mod results;
mod rules;
mod shop;
mod states;
mod telemetry;
mod till;
mod timing;
mod transactions;
