//! Operations that finish by themselves.

mod arguments;
mod attempts;
mod costs;
mod jobs;
mod parking;
mod saved;
mod shop;
mod stores;
mod wiring;
