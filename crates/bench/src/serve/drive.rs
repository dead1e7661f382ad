//! Sends a workload on time, with a task for each stream, and shows how far it has come.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};

use super::answer::{Answer, Failure, Reader};
use super::target::Target;
use super::workload::{Request, Workload};

const PROGRESS_EVERY: Duration = Duration::from_millis(500);
const TEMPLATE: &str = "{elapsed_precise} {wide_bar} {pos} of {len}{msg}";
const INTERRUPTED: &str = "interrupted";

/// Times count from when the first request was due.
pub(super) struct Run {
    pub(super) answers: Vec<Answer>,
    pub(super) background: Vec<Answer>,
    pub(super) duration: f64,
    pub(super) interrupted: bool,
}

struct Driver {
    target: Target,
    workload: Workload,
    epoch: Instant,
    /// Ends every stream.
    stop: watch::Sender<bool>,
    counts: Counts,
}

/// For the progress bar. All but `chunks` leave out the background.
#[derive(Default)]
struct Counts {
    sent: AtomicUsize,
    ended: AtomicUsize,
    failed: AtomicUsize,
    chunks: AtomicUsize,
}

/// On an `interrupt` it returns what there is so far.
pub(super) async fn run(target: Target, workload: Workload, interrupt: impl Future<Output = ()>) -> Result<Run> {
    let (stop, counts) = Default::default();
    let driver = Arc::new(Driver { target, workload, epoch: Instant::now(), stop, counts });
    let (mut background, mut requests, mut answers, mut start) = (JoinSet::new(), JoinSet::new(), Vec::new(), 0.0);
    let work = async {
        driver.warm_up().await?;
        driver.start_background(&mut background).await;
        start = driver.now();
        driver.send_all(start, &mut requests).await?;
        while let Some(answer) = requests.join_next().await {
            answers.push(answer?);
        }
        anyhow::Ok(())
    };
    let interrupted = tokio::select! {
        result = work => result.map(|()| false)?,
        () = interrupt => true,
        () = driver.show_progress() => unreachable!("the bar lasts until it is dropped"),
    };
    let duration = driver.now() - start;
    driver.stop.send_replace(true);
    answers.extend(requests.join_all().await);
    let mut background: Vec<_> = background.join_all().await.into_iter().flatten().collect();
    answers.iter_mut().chain(&mut background).for_each(|answer| answer.rebase(start));
    Ok(Run { answers, background, duration, interrupted })
}

impl Driver {
    fn now(&self) -> f64 {
        self.epoch.elapsed().as_secs_f64()
    }

    async fn warm_up(&self) -> Result<()> {
        for request in self.workload.warmups() {
            let answer = self.ask(self.prepare(&request), None, || ()).await;
            if let Some(Failure { cause, message }) = answer.failure {
                bail!("a warm-up request failed ({cause}: {message})");
            }
        }
        Ok(())
    }

    /// Returns once each stream has had a token, or has failed. One that fails is not started again.
    async fn start_background(self: &Arc<Self>, tasks: &mut JoinSet<Vec<Answer>>) {
        let (starting, mut all_started) = mpsc::channel::<()>(1);
        for stream in 0..self.workload.background_streams() {
            let (driver, mut starting) = (self.clone(), Some(starting.clone()));
            tasks.spawn(async move {
                let mut answers = Vec::new();
                loop {
                    let prepared = driver.prepare(&driver.workload.background(stream, answers.len()));
                    let mut answer = driver.ask(prepared, None, || drop(starting.take())).await;
                    let is_last = answer.failure.is_some();
                    answer.failure.take_if(|failure| failure.cause == INTERRUPTED);
                    answers.push(answer);
                    if is_last {
                        return answers;
                    }
                }
            });
        }
        drop(starting);
        all_started.recv().await;
    }

    async fn send_all(self: &Arc<Self>, start: f64, tasks: &mut JoinSet<Answer>) -> Result<()> {
        let slots = Arc::new(Semaphore::new(self.workload.concurrency()));
        for (index, arrival) in self.workload.arrivals().enumerate() {
            // Made ahead of its time, so that making it is not measured.
            let prepared = self.prepare(&self.workload.request(index));
            let due = arrival.map(|arrival| start + arrival.as_secs_f64());
            if let Some(due) = due.filter(|&due| due > self.now()) {
                sleep_until(self.epoch + Duration::from_secs_f64(due)).await;
            }
            let (slot, driver) = (slots.clone().acquire_owned().await?, self.clone());
            self.counts.sent.fetch_add(1, Relaxed);
            tasks.spawn(async move {
                let answer = driver.ask(prepared, due, || ()).await;
                driver.counts.ended.fetch_add(1, Relaxed);
                driver.counts.failed.fetch_add(answer.failure.is_some().into(), Relaxed);
                drop(slot);
                answer
            });
        }
        Ok(())
    }

    fn prepare(&self, request: &Request) -> (String, Answer) {
        let answer =
            Answer { prompt_tokens: request.prompt.len(), max_tokens: request.max_tokens, ..Answer::default() };
        (self.target.body(request), answer)
    }

    /// A request that is sent late is still timed from when it was `due`, or a server that held up its client would
    /// look the faster for it.
    async fn ask(&self, (body, answer): (String, Answer), due: Option<f64>, mut on_token: impl FnMut()) -> Answer {
        let (sent, mut stop) = (self.now(), self.stop.subscribe());
        let mut reader = Reader::new(Answer { due: due.unwrap_or(sent), sent, ..answer });
        let on_tokens = |chunks| {
            self.counts.chunks.fetch_add(chunks, Relaxed);
            on_token();
        };
        let outcome = tokio::select! {
            biased;
            _ = stop.wait_for(|&stop| stop) => Err(Failure::new(INTERRUPTED, "the run was stopped before its end")),
            outcome = self.target.stream(body, &mut reader, self.epoch, on_tokens) => outcome,
        };
        reader.finish(self.now(), outcome)
    }

    /// Never returns. It draws on standard error, and only if that is a terminal.
    async fn show_progress(&self) {
        let bar = ProgressBar::new(self.workload.requests as u64)
            .with_style(ProgressStyle::with_template(TEMPLATE).expect("the template is valid"))
            .with_finish(ProgressFinish::AndClear);
        let Counts { sent, ended, failed, chunks } = &self.counts;
        while !bar.is_hidden() {
            let since = Instant::now();
            sleep(PROGRESS_EVERY).await;
            let rate = chunks.swap(0, Relaxed) as f64 / since.elapsed().as_secs_f64();
            let [ended, sent, failed] = [ended, sent, failed].map(|count| count.load(Relaxed));
            bar.set_message(format!(", {} running, {failed} failed, {rate:5.0} tokens/s", sent.saturating_sub(ended)));
            bar.set_position(ended as u64);
        }
        pending().await
    }
}
