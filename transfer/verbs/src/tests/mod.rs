//! The logic against fake tables and a fake queue, and the whole crate against Soft-RoCE.

mod choice;
mod handshake;
mod pump;
mod regions;
#[cfg(feature = "rdma-tests")]
mod softroce;

/// The same numbers on every run.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % bound
    }
}
