//! Messages on a stream: each behind its length in two bytes.

use tokio::io::AsyncRead;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

/// Enough for the usual message, and little to hold for each of many idle connections.
const FIRST_BUFFER: usize = 512;

/// The stream fails as soon as it announces a message of more than `limit` bytes.
pub fn messages<R: AsyncRead>(reader: R, limit: usize) -> FramedRead<R, LengthDelimitedCodec> {
    let codec = LengthDelimitedCodec::builder().length_field_type::<u16>().max_frame_length(limit).new_codec();
    FramedRead::with_capacity(reader, codec, FIRST_BUFFER)
}

pub fn frame(message: &[u8]) -> Vec<u8> {
    [&(message.len() as u16).to_be_bytes(), message].concat()
}
