//! What the inference path calls, and the two threads that do the work.
//!
//! The inference path only puts events on a channel, which never waits. One thread adds them to the totals, and another
//! posts the totals, so events do not pile up while the sidecar is slow.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{channel, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{io, thread};

use crate::eredu::CacheResidencyReport;
use crate::push::{log, Pusher, Settings};
use crate::totals::Totals;

const INTERVAL: Duration = Duration::from_secs(1);
const CLOSE_WAIT: Duration = Duration::from_secs(1);

/// A cache's latest report, until the totals take it.
type Slot = Arc<Mutex<Option<CacheResidencyReport>>>;

enum Event {
    Updated(u64, Slot),
    Dropped(u64),
    Closed { is_final: bool },
}

/// Sends the totals of all tracked caches once a second. Dropping it sends a last report, and waits a second at most.
pub struct Reporter {
    events: Sender<Event>,
    next_cache: AtomicU64,
    /// Nothing is sent on this channel. It disconnects when the last report has gone out.
    finished: Mutex<Receiver<()>>,
}

impl Reporter {
    /// This cannot fail. Problems are written to standard error, and inference goes on without reports.
    pub fn start(settings: Settings) -> Self {
        let (events, inbox) = channel();
        let (finishing, finished) = channel();
        if let Err(error) = spawn_threads(settings, inbox, finishing) {
            log(&format!("no reports will be sent: {error}"));
        }
        Self {
            events,
            next_cache: AtomicU64::new(0),
            finished: Mutex::new(finished),
        }
    }

    /// Keep the result beside the cache, so that the two are dropped together.
    pub fn track(&self) -> TrackedCache {
        TrackedCache {
            id: self.next_cache.fetch_add(1, Ordering::Relaxed),
            events: self.events.clone(),
            slot: Slot::default(),
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        // After a panic the last report is not final, so that the source shows as down when it expires.
        let is_final = !thread::panicking();
        let _ = self.events.send(Event::Closed { is_final });
        let _ = lock(&self.finished).recv_timeout(CLOSE_WAIT);
    }
}

/// One cache's share of the totals. Dropping it removes the cache from the gauges, and leaves the counters as they are.
pub struct TrackedCache {
    id: u64,
    events: Sender<Event>,
    slot: Slot,
}

impl TrackedCache {
    /// Call this as the cache changes, and once more before it is dropped: only what is reported is counted.
    pub fn update(&mut self, report: CacheResidencyReport) {
        // A report that still waits is replaced, so that frequent updates cannot fill the memory.
        if let Ok(Some(waiting)) = self.slot.try_lock().as_deref_mut() {
            *waiting = report;
            return;
        }
        self.slot = Arc::new(Mutex::new(Some(report)));
        let _ = self.events.send(Event::Updated(self.id, Arc::clone(&self.slot)));
    }
}

impl Drop for TrackedCache {
    fn drop(&mut self) {
        let _ = self.events.send(Event::Dropped(self.id));
    }
}

fn spawn_threads(settings: Settings, inbox: Receiver<Event>, finishing: Sender<()>) -> io::Result<()> {
    let totals = Arc::new(Mutex::new(Totals::default()));
    let shared = Arc::clone(&totals);
    let (closing, closed) = channel();
    let named = |name: &str| thread::Builder::new().name(name.into());
    named("kvgauge-totals").spawn(move || add_up(inbox, &shared, closing))?;
    named("kvgauge-push").spawn(move || {
        keep_pushing(Pusher::new(settings), &totals, closed);
        drop(finishing);
    })?;
    Ok(())
}

fn add_up(inbox: Receiver<Event>, totals: &Mutex<Totals>, closing: Sender<bool>) {
    for event in inbox {
        match event {
            Event::Updated(cache, slot) => {
                let taken = lock(&slot).take();
                if let Some(report) = taken {
                    lock(totals).update(cache, &report);
                }
            }
            Event::Dropped(cache) => lock(totals).remove(cache),
            Event::Closed { is_final } => {
                let _ = closing.send(is_final);
                return;
            }
        }
    }
}

fn keep_pushing(mut pusher: Pusher, totals: &Mutex<Totals>, closed: Receiver<bool>) {
    loop {
        let end = closed.recv_timeout(INTERVAL);
        let report = pusher.report(&lock(totals), end == Ok(true));
        pusher.push(&report);
        if end != Err(RecvTimeoutError::Timeout) {
            return;
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
