//! Builds a kvgauge report from the totals, and posts it.

use std::io::Write;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};
use std::{fs, io, process};

use serde_json::{json, Value};

use crate::figures::Part;
use crate::totals::Totals;

const TIMEOUT: Duration = Duration::from_secs(2);

pub struct Settings {
    /// The sidecar's push address, such as `http://127.0.0.1:19841`.
    pub url: String,
    /// The name of this sender.
    pub source: String,
    pub model: String,
    /// The device bytes that all caches may hold together. Usage is the share of it that they do hold.
    pub device_budget_bytes: NonZeroU64,
    /// A file with the sidecar's push token, if it has one.
    pub token_file: Option<PathBuf>,
}

pub struct Pusher {
    settings: Settings,
    agent: ureq::Agent,
    run: String,
    sequence: u64,
    /// What went wrong with the last report. It is logged only when it changes.
    problem: Option<String>,
}

impl Pusher {
    pub fn new(settings: Settings) -> Self {
        let started = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let agent = ureq::builder().timeout_connect(TIMEOUT).timeout(TIMEOUT).redirects(0);
        Self {
            settings,
            agent: agent.build(),
            run: format!("{}-{}", process::id(), started.as_nanos()),
            sequence: 0,
            problem: None,
        }
    }

    pub fn report(&mut self, totals: &Totals, is_final: bool) -> Value {
        let budget = self.settings.device_budget_bytes.get();
        // Nothing is known until the first cache reports. Later, eredu can briefly exceed its budget.
        let held = totals.get((Part::Whole, "current_device_bytes"));
        let usage = held.map(|held| held.min(budget) as f64 / budget as f64);
        self.sequence += 1;
        json!({
            "source": self.settings.source,
            "model": self.settings.model,
            "backend": "eredu",
            "run": self.run,
            "sequence": self.sequence,
            "final": is_final,
            "schedule": {"cache_usage": usage},
            "tiers": {"device": {"capacity_bytes": budget, "resident_ratio": usage}},
            "residency": totals.residency(),
            // A reason is used only while its signal has no value.
            "absent": {"usage": "no_traffic", "residency": "no_traffic"},
        })
    }

    /// Posts a report once. One that fails is not retried, because the next has the same totals or later ones.
    pub fn push(&mut self, report: &Value) {
        let problem = self.post(report).err();
        if problem != self.problem {
            log(problem.as_deref().unwrap_or("reports are accepted again"));
        }
        self.problem = problem;
    }

    fn post(&self, report: &Value) -> Result<(), String> {
        let url = format!("{}/api/v1/reports", self.settings.url.trim_end_matches('/'));
        let mut request = self.agent.post(&url).set("Content-Type", "application/json");
        if let Some(file) = &self.settings.token_file {
            let text = fs::read_to_string(file).map_err(|error| format!("cannot read {}: {error}", file.display()))?;
            let token = text.trim_start_matches('\u{feff}').trim();
            // ureq would refuse such a header too, but its error would repeat the token.
            if !token.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
                return Err(format!("{} must hold one line of printable ASCII", file.display()));
            }
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        match request.send_string(&report.to_string()) {
            Ok(answer) if answer.status() == 204 => Ok(()),
            Ok(answer) | Err(ureq::Error::Status(_, answer)) => {
                let status = answer.status();
                let text: String = answer.into_string().unwrap_or_default().chars().take(300).collect();
                Err(format!("{url} answered {status}: {}", text.trim()))
            }
            Err(error) => Err(format!("cannot push reports, and will keep trying: {error}")),
        }
    }
}

/// Unlike `eprintln!`, this does not panic if standard error is closed.
pub fn log(message: &str) {
    let _ = writeln!(io::stderr(), "kvgauge: {message}");
}
