//! Keeps one client from starving the others, and remembers who is being held back. A client is an address.

mod held_back;
mod rate;
mod shares;

pub use held_back::{HeldBack, Limit, Register};
pub use rate::RateLimit;
pub use shares::{Share, Shares};
