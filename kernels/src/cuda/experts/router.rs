//! Choosing each row's experts.

use super::{Experts, MoeKernel, address_of};
use crate::{
    MoeSpec, Result,
    cuda::{
        compile::Target,
        core::Core,
        driver::{Address, Argument},
        product::Product,
        rows::Residual,
        tensor::Rows,
    },
};

/// Rows in a block of `route`.
const ROUTED_ROWS: usize = 4;
/// The blocks of a cluster of `add_norm_route`, and its rows.
pub(super) const CLUSTER: usize = 8;
/// A block of it holds a slice of the router's weights in registers, in tiles of so many logits by so many columns.
const TILE: [usize; 2] = [64, 32];
const MAX_TILES: usize = 16;
/// With more rows its blocks do not all run at once.
const MAX_FUSED_ROWS: usize = 128;

/// Whether `norm_route.cu` takes these experts.
pub(super) fn fuses_norm(moe: &MoeSpec, target: Target) -> bool {
    let logits = moe.experts + usize::from(moe.shared_gate);
    target.hopper && logits.div_ceil(TILE[0]) * moe.hidden.div_ceil(CLUSTER * TILE[1]) <= MAX_TILES
}

/// What `router.cuh` calls a `Routing`.
#[repr(C)]
pub(super) struct RoutedRows {
    table: Address,
    bias: Address,
    counters: Address,
    lists: Address,
    choices: Address,
    shares: Address,
    by_token: Address,
    drawn: Address,
    rows: u32,
    capacity: u32,
}

impl Argument for RoutedRows {}

impl MoeKernel {
    /// The rows in `table`. If routing `enlists` them, it also puts each pair on its expert's list.
    pub(super) fn routed_rows(
        &self,
        core: &Core,
        (table, drawn): (Address, Address),
        rows: usize,
        experts: &Experts,
        enlists: bool,
    ) -> RoutedRows {
        let routing = &self.products.routing;
        RoutedRows {
            table,
            bias: address_of(experts.bias.as_ref()),
            counters: routing.counts.address,
            lists: if enlists { routing.lists.address } else { 0 },
            choices: routing.choices.address,
            shares: self.shares.address,
            by_token: address_of(experts.by_token.as_ref()),
            drawn,
            rows: rows as u32,
            capacity: core.setup.limits.rows as u32,
        }
    }

    pub(super) fn route(&self, core: &mut Core, routed: &RoutedRows, experts: &Experts, x: Rows) -> Result<()> {
        let (rows, logits) = (routed.rows as usize, self.logits.address);
        core.multiply(&Product::logits(rows, x, experts.router.plain()?, logits))?;
        core.stream.launch(&self.route, [rows.div_ceil(ROUTED_ROWS), 1, 1], &[routed, &logits])
    }

    /// Whether routing so many rows can also make them, by the addition to the residual and its norm.
    pub(in crate::cuda) fn routes_with_norm(&self, core: &Core, rows: usize) -> bool {
        self.add_norm_route.is_some() && rows <= MAX_FUSED_ROWS && !core.setup.limits.batch_invariant
    }

    pub(super) fn add_norm_and_route(
        &self,
        core: &Core,
        routed: &RoutedRows,
        experts: &Experts,
        residual: &Residual,
        x: Rows,
    ) -> Result<()> {
        let kernel = self.add_norm_route.as_ref().expect("the caller asked `routes_with_norm`");
        let grid = [CLUSTER, (routed.rows as usize).div_ceil(CLUSTER), 1];
        core.stream.launch(kernel, grid, &[residual, &x, &experts.router.plain()?.view(), routed])
    }
}
