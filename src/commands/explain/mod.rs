//! `portolan explain`.

mod address;
mod name;
mod service;

use std::fmt;

use anyhow::ensure;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::fleet::{self, Daemons, Facts};
use super::output;
use crate::admin::Request;
use crate::cli::{Explain, Subject};

pub fn main(arguments: &Explain) -> anyhow::Result<()> {
    let Explain { subject, pod, from, r#type, .. } = arguments;
    let is_name = matches!(subject, Subject::Name(_));
    ensure!(
        is_name || (pod.is_none() && from.is_none() && r#type.is_none()),
        "--pod, --from and --type are for a DNS name, and {subject} is none"
    );
    match subject.clone() {
        Subject::Service(service) => explain(arguments, &Request::Explain { service }, service::as_text),
        Subject::Address(place) => explain(arguments, &Request::ExplainAddress(place), address::as_text),
        Subject::Name(name) => explain(
            arguments,
            &Request::ExplainName { name, pod: pod.clone(), from: *from, r#type: r#type.clone() },
            name::as_text,
        ),
    }
}

fn explain<T: Facts + Serialize + DeserializeOwned>(
    Explain { subject, pod, from, r#type, query }: &Explain,
    request: &Request,
    as_text: fn(&mut String, &T) -> fmt::Result,
) -> anyhow::Result<()> {
    let daemons = Daemons::find(query, pod.as_deref())?;
    let options = [
        ("pod", pod.clone()),
        ("from", from.or(daemons.pod_address()).map(|it| it.to_string())),
        ("type", r#type.clone()),
    ];
    let options = options.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
    let command: Vec<_> =
        ["explain".into()].into_iter().chain(options).chain(["--".into(), subject.to_string()]).collect();
    match daemons {
        Daemons::One(daemon) => output::report(&daemon.ask(request, &command)?, query.output, as_text),
        Daemons::Many(fleet) => fleet::explain(&fleet, &command, query.output, as_text),
    }
}
