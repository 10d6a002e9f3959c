//! The built-in policies and a stranger's, under the kit and on made-up traffic.

mod connector;
mod conversations;
mod kit;
mod liar;
mod traffic;
