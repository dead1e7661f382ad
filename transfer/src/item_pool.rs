//! A fixed number of things that are lent in turn: staging buffers, queue pairs, places on a lane.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use crate::lock;

pub(crate) struct ItemPool<T> {
    stock: Arc<Stock<T>>,
    len: usize,
}

struct Stock<T> {
    /// A stack, because what was used last is most likely still in the cache.
    items: Mutex<Vec<T>>,
    available: Semaphore,
}

/// Another way to the same things.
impl<T> Clone for ItemPool<T> {
    fn clone(&self) -> Self {
        Self { stock: Arc::clone(&self.stock), len: self.len }
    }
}

impl<T> FromIterator<T> for ItemPool<T> {
    fn from_iter<Items: IntoIterator<Item = T>>(items: Items) -> Self {
        let items = Vec::from_iter(items);
        let len = items.len();
        Self { stock: Arc::new(Stock { items: Mutex::new(items), available: Semaphore::new(len) }), len }
    }
}

impl<T> ItemPool<T> {
    /// Counts what is lent out too.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// First come, first served. Cancel-safe.
    pub(crate) async fn acquire(&self) -> PoolGuard<T> {
        self.stock.available.acquire().await.expect("the semaphore is never closed").forget();
        PoolGuard { item: lock(&self.stock.items).pop(), stock: Arc::clone(&self.stock) }
    }
}

/// Goes back when dropped.
pub(crate) struct PoolGuard<T> {
    item: Option<T>,
    stock: Arc<Stock<T>>,
}

impl<T> Deref for PoolGuard<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.item.as_ref().expect("there is an item for every permit")
    }
}

impl<T> DerefMut for PoolGuard<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.item.as_mut().expect("there is an item for every permit")
    }
}

impl<T> Drop for PoolGuard<T> {
    fn drop(&mut self) {
        lock(&self.stock.items).extend(self.item.take());
        self.stock.available.add_permits(1);
    }
}
