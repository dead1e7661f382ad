use std::sync::Mutex;
use std::thread;

use crate::Error;

/// Runs `job` on each item, `threads` at a time, and returns the results in no particular order. After a failure no
/// further item is begun.
pub(crate) fn map<Item: Sync, Output: Send>(
    items: &[Item],
    threads: usize,
    job: impl Fn(&Item) -> Result<Output, Error> + Sync,
) -> Result<Vec<Output>, Error> {
    let queue = Mutex::new(items.iter());
    let queue = || queue.lock().expect("no job runs under the lock");
    let work = || {
        let results = std::iter::from_fn(|| queue().next()).map(&job);
        results.collect::<Result<Vec<_>, _>>().inspect_err(|_| *queue() = [].iter())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads.min(items.len())).map(|_| scope.spawn(work)).collect();
        let mut outputs = Vec::new();
        for worker in workers {
            outputs.extend(worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
        }
        Ok(outputs)
    })
}
