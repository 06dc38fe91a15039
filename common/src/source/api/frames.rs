//! Splits the body of a watch into its events: lines of JSON, or protobuf with a length before each.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::ApiError;
use crate::source::decode::Encoded;
use crate::source::protobuf::{self, Decode, message};

pub(in crate::source) struct Frame<'a> {
    /// `ADDED`, `MODIFIED`, `DELETED`, `BOOKMARK` or `ERROR`.
    pub change: &'a [u8],
    pub object: Encoded<'a>,
}

/// Takes the first event off `input`, if all of it has arrived.
pub(in crate::source) fn next<'a>(input: &mut &'a [u8]) -> Result<Option<Frame<'a>>, ApiError> {
    // No length within our limit begins with a brace.
    if input.first() == Some(&b'{') { json(input) } else { binary(input) }
}

fn json<'a>(input: &mut &'a [u8]) -> Result<Option<Frame<'a>>, ApiError> {
    #[derive(Deserialize)]
    struct Line<'a> {
        r#type: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }
    let Some(line) = input.iter().position(|byte| *byte == b'\n').and_then(|end| input.split_off(..=end)) else {
        return Ok(None);
    };
    let line: Line = serde_json::from_slice(line).map_err(|error| ApiError::Malformed(error.to_string()))?;
    Ok(Some(Frame { change: line.r#type.as_bytes(), object: Encoded::Json(line.object.get()) }))
}

fn binary<'a>(input: &mut &'a [u8]) -> Result<Option<Frame<'a>>, ApiError> {
    #[derive(Default)]
    struct Event<'a> {
        change: &'a [u8],
        object: Extension<'a>,
    }
    #[derive(Default)]
    struct Extension<'a> {
        raw: &'a [u8],
    }
    message! {
        Event<'a> { 1 => change, 2 => object }
        Extension<'a> { 1 => raw }
    }
    let whole = input
        .split_first_chunk()
        .and_then(|(length, rest)| rest.split_at_checked(u32::from_be_bytes(*length) as usize));
    let Some((frame, rest)) = whole else { return Ok(None) };
    *input = rest;
    let Event { change, object } = Event::decode(frame)?;
    Ok(Some(Frame { change, object: Encoded::Protobuf(protobuf::unwrap(object.raw)?) }))
}
