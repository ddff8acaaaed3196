//! Running totals over caches that come and go.

use std::collections::{BTreeMap, HashMap};

use serde_json::{json, Map, Value};

use crate::eredu::CacheResidencyReport;
use crate::figures::{figures, Key, Part, Rule, TRANSFER_WAIT};

/// Each peak that several caches reach together, and the gauge that it is the peak of.
const JOINT_PEAKS: [(&str, &str); 5] = [
    ("peak_device_bytes", "current_device_bytes"),
    ("peak_host_bytes", "current_host_bytes"),
    ("peak_disk_bytes", "current_disk_bytes"),
    ("peak_in_flight_write_bytes", "in_flight_write_bytes"),
    ("peak_in_flight_host_demotion_bytes", "in_flight_host_demotion_bytes"),
];

#[derive(Default)]
pub struct Totals {
    /// Every figure that any cache has reported, with its total if it is a counter or a peak.
    kept: BTreeMap<Key, (Rule, u64)>,
    /// The latest figures of each live cache.
    live: HashMap<u64, BTreeMap<Key, u64>>,
}

impl Totals {
    pub fn update(&mut self, cache: u64, report: &CacheResidencyReport) {
        let mut before = self.live.remove(&cache).unwrap_or_default();
        let mut latest = BTreeMap::new();
        for (key, rule, value) in figures(report) {
            let (_, total) = self.kept.entry(key).or_insert((rule, 0));
            match rule {
                Rule::Counter => {
                    // A counter that fell was reset, so all of its value is new.
                    let increase = value.checked_sub(before.remove(&key).unwrap_or(0)).unwrap_or(value);
                    *total = total.saturating_add(increase);
                }
                Rule::Peak => *total = value.max(*total),
                Rule::Gauge | Rule::Largest => {}
            }
            latest.insert(key, value);
        }
        // If a layer's row is missing now and comes back, its counters must not be added again.
        before.retain(|key, _| matches!(self.kept.get(key), Some((Rule::Counter, _))));
        latest.extend(before);
        self.live.insert(cache, latest);

        for (peak, gauge) in JOINT_PEAKS {
            let together = self.get((Part::Whole, gauge));
            if let (Some(together), Some((_, highest))) = (together, self.kept.get_mut(&(Part::Whole, peak))) {
                *highest = together.max(*highest);
            }
        }
    }

    pub fn remove(&mut self, cache: u64) {
        self.live.remove(&cache);
    }

    /// One figure of all caches together.
    pub fn get(&self, key: Key) -> Option<u64> {
        let (rule, total) = *self.kept.get(&key)?;
        let live = self.live.values().filter_map(|cache| cache.get(&key).copied());
        match rule {
            Rule::Counter | Rule::Peak => Some(total),
            Rule::Gauge => Some(live.fold(0, u64::saturating_add)),
            Rule::Largest => live.max(),
        }
    }

    /// The `residency` of a kvgauge report.
    pub fn residency(&self) -> Value {
        let mut parts = BTreeMap::<Part, Map<String, Value>>::new();
        for &(part, name) in self.kept.keys() {
            let value = match self.get((part, name)) {
                Some(nanoseconds) if name == TRANSFER_WAIT => json!(nanoseconds as f64 / 1e9),
                value => json!(value),
            };
            parts.entry(part).or_default().insert(name.into(), value);
        }
        let mut whole = parts.remove(&Part::Whole).unwrap_or_default();
        whole.insert("per_layer_overflow".into(), json!(parts.remove(&Part::Overflow)));
        let rows = parts.into_iter().filter_map(|(part, stats)| match part {
            Part::Layer(layer) => Some(json!({"global_layer": layer, "stats": stats})),
            Part::Whole | Part::Overflow => None,
        });
        whole.insert("per_layer".into(), rows.collect());
        whole.into()
    }
}
