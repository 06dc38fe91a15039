//! Writes a metric with all its series in one call.

use std::fmt::{self, Display};

use portolan_common::histogram::Durations;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;

pub(super) type Labels = Vec<(&'static str, String)>;

pub(super) fn labels<const N: usize>(pairs: [(&'static str, &dyn Display); N]) -> Labels {
    pairs.map(|(name, value)| (name, value.to_string())).into()
}

/// A single series with no labels.
pub(super) fn one<T>(value: T) -> [(Labels, T); 1] {
    [(Labels::new(), value)]
}

pub(super) struct Page<'a>(pub DescriptorEncoder<'a>);

impl Page<'_> {
    pub fn flag(&mut self, name: &str, help: &str, value: bool) -> fmt::Result {
        self.0.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&i64::from(value))
    }

    pub fn gauge(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (Labels, f64)>) -> fmt::Result {
        self.write(name, help, MetricType::Gauge, series, |encoder, value| match value.fract() {
            0.0 => encoder.encode_gauge(&(value as i64)),
            _ => encoder.encode_gauge(&value),
        })
    }

    /// `_total` is added to the name.
    pub fn counter<T: prometheus_client::encoding::EncodeCounterValue>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, T)>,
    ) -> fmt::Result {
        self.write(name, help, MetricType::Counter, series, |encoder, value| {
            encoder.encode_counter::<NoLabelSet, _, u64>(&value, None)
        })
    }

    pub fn histogram<'d>(
        &mut self,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, &'d Durations)>,
    ) -> fmt::Result {
        self.write(name, help, MetricType::Histogram, series, |encoder, durations| {
            let seconds = |bound: Option<std::time::Duration>| bound.map_or(f64::MAX, |bound| bound.as_secs_f64());
            let buckets: Vec<_> = durations.buckets().map(|(bound, count)| (seconds(bound), count)).collect();
            encoder.encode_histogram::<NoLabelSet>(durations.sum.as_secs_f64(), durations.count(), &buckets, None)
        })
    }

    fn write<T>(
        &mut self,
        name: &str,
        help: &str,
        kind: MetricType,
        series: impl IntoIterator<Item = (Labels, T)>,
        encode: impl Fn(&mut MetricEncoder<'_>, T) -> fmt::Result,
    ) -> fmt::Result {
        let mut metric = self.0.encode_descriptor(name, help, None, kind)?;
        series.into_iter().try_for_each(|(labels, value)| match labels.is_empty() {
            true => encode(&mut metric, value),
            false => encode(&mut metric.encode_family(&labels)?, value),
        })
    }
}
