//! Plays three short chats, each with a made-up cache of its own, and reports them.

use std::num::NonZeroU64;
use std::time::Duration;
use std::{env, thread};

use kvgauge_sender::eredu::CacheResidencyReport;
use kvgauge_sender::{Reporter, Settings};

const BLOCK_BYTES: u64 = 1 << 20;
const BLOCK_TOKENS: u64 = 256;

fn main() {
    let reporter = Reporter::start(Settings {
        url: env::var("KVGAUGE_PUSH_URL").unwrap_or_else(|_| "http://127.0.0.1:19841".into()),
        source: "from-rust".into(),
        model: "smollm2".into(),
        device_budget_bytes: NonZeroU64::new(16 * BLOCK_BYTES).expect("the budget is not 0"),
        token_file: env::var_os("KVGAUGE_PUSH_TOKEN_FILE").map(Into::into),
    });
    for chat in 1..=3 {
        let mut tracked = reporter.track();
        for blocks in 1..=8 {
            thread::sleep(Duration::from_millis(100));
            tracked.update(cache_report(blocks));
        }
        println!("Chat {chat} has ended, and its cache is dropped.");
    }
}

/// In a real program, eredu gives this report.
fn cache_report(blocks: u64) -> CacheResidencyReport {
    CacheResidencyReport {
        logical_cached_tokens: blocks * BLOCK_TOKENS,
        key_value_blocks: blocks,
        device_blocks: blocks,
        current_device_bytes: blocks * BLOCK_BYTES,
        peak_device_bytes: blocks * BLOCK_BYTES,
        block_seals: blocks,
        ..Default::default()
    }
}
