//! The one cache. Sources send [`Event`]s to the [`Index`], whose single writer builds a [`View`]. The
//! [`PublishBarrier`] keeps new addresses out of it until they are programmed. Readers get it through a [`SharedView`].

mod barrier;
mod checkpoint;
mod dns_service;
mod index;
mod runs;
mod shared;
mod sliceless;
mod table;
mod view;

pub use barrier::{Generation, PublishBarrier};
/// Their released names.
pub use barrier::{Generation as Ticket, PublishBarrier as Gate};
pub use checkpoint::{Checkpoint, SAVED_KINDS, SavedList};
pub use index::{Changes, Event, Index};
pub use shared::SharedView;
pub use sliceless::Request;
pub use view::View;
