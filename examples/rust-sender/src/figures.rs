//! Reads eredu's structs, which have no `Serialize`, into lists of named figures.

use crate::eredu::CacheResidencyReport;

/// How the figures of several caches become one.
#[derive(Clone, Copy)]
pub enum Rule {
    /// The sum of the increases of all caches, dropped ones included.
    Counter,
    /// The highest value that any cache has had.
    Peak,
    /// The sum over live caches.
    Gauge,
    /// The highest value among live caches. It is absent while there is none.
    Largest,
}

/// The part of a report that a figure is in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Whole,
    Layer(usize),
    Overflow,
}

/// A figure's part, and its field's name.
pub type Key = (Part, &'static str);

/// The one figure that is a `Duration`. It is counted in nanoseconds.
pub const TRANSFER_WAIT: &str = "transfer_wait";

/// Appends the named fields of a struct to a list, each with the rule that it stands under.
macro_rules! read {
    ($list:ident, $part:expr, $from:expr, { $($rule:ident: $($field:ident),+;)+ }) => {
        $list.extend([$($((($part, stringify!($field)), Rule::$rule, $from.$field as u64),)+)+]);
    };
}

/// Appends the fields that a layer and a whole cache both have. They are two structs, so this cannot be a function.
macro_rules! read_shared {
    ($list:ident, $part:expr, $from:expr) => {
        read!($list, $part, $from, {
            Gauge: logical_cached_tokens, key_value_blocks, compressed_latent_blocks, device_blocks, host_blocks,
                disk_blocks, current_device_bytes, current_host_bytes, current_disk_bytes, mutable_tail_bytes,
                in_flight_write_blocks, in_flight_write_bytes, in_flight_host_demotion_blocks,
                in_flight_host_demotion_bytes, protected_recent_blocks, protected_prefix_blocks;
            Counter: host_promotions, disk_promotions, host_demotions, disk_demotions, transfer_bytes, demand_hits,
                demand_misses, in_flight_waits, failures, prefill_full_attention_blocks, prefill_full_attention_bytes,
                decode_full_attention_blocks, decode_full_attention_bytes;
            Peak: attention_scratch_peak_bytes;
        });
        let nanoseconds = $from.transfer_wait.as_nanos().try_into().unwrap_or(u64::MAX);
        $list.push((($part, TRANSFER_WAIT), Rule::Counter, nanoseconds));
    };
}

/// Every figure that the report has.
pub fn figures(report: &CacheResidencyReport) -> Vec<(Key, Rule, u64)> {
    let mut list = Vec::new();
    read_shared!(list, Part::Whole, report);
    read!(list, Part::Whole, report, {
        Counter: evictions, discarded_sliding_blocks, block_seals, tail_allocations, queue_backpressure, cancellations,
            prompt_cache_saves, prompt_cache_loads, prompt_cache_bytes, imported_buffered_shards;
        Peak: peak_device_bytes, peak_host_bytes, peak_disk_bytes, peak_in_flight_write_bytes,
            peak_in_flight_host_demotion_bytes, queue_peak_occupancy;
        Largest: queue_capacity, per_layer_overflow_layers;
    });
    // Every cache repeats these figures of the process, so they must not be added up.
    for (name, sampled) in [
        ("process_rss_bytes", report.process_rss_bytes),
        ("process_minor_page_faults", report.process_minor_page_faults),
        ("process_major_page_faults", report.process_major_page_faults),
    ] {
        list.extend(sampled.map(|value| ((Part::Whole, name), Rule::Peak, value)));
    }
    for row in &report.per_layer {
        read_shared!(list, Part::Layer(row.global_layer), row.stats);
    }
    read_shared!(list, Part::Overflow, report.per_layer_overflow);
    list
}
