//! `portolan schema`.

use portolan_common::config::Config;

use super::output;

pub fn main() -> anyhow::Result<()> {
    output::print(Config::schema())
}
