//! What the readers of configurations and of manifests share.

/// The parser's message without its place, which callers print in their own way.
pub fn cause(error: &serde_saphyr::Error) -> String {
    let message = error.render_with_formatter(&serde_saphyr::UserMessageFormatter);
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    cause.chars().map(|character| if character.is_control() { ' ' } else { character }).collect()
}
