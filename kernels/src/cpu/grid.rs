//! Borrowed matrices whose rows need not be adjacent, so that threads can share one by columns as well as by rows.
#![allow(unsafe_code)]

use std::iter;
use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{slice_from_raw_parts, slice_from_raw_parts_mut};

/// A shared borrow of each of its rows, and of nothing that lies between them.
#[derive(Clone, Copy)]
pub(super) struct Grid<'a, T = f32> {
    first: *const T,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a [T]>,
}

/// The only borrow of each of its rows, which never overlap.
pub(super) struct GridMut<'a>(Grid<'a>);

// SAFETY: a grid is as good as a `&[T]` for each row, and a `GridMut` as a `&mut [f32]`.
unsafe impl<T: Sync> Send for Grid<'_, T> {}
// SAFETY: as above. Nothing writes through a `&Grid` or a `&GridMut`.
unsafe impl<T: Sync> Sync for Grid<'_, T> {}

impl<'a, T: Copy> Grid<'a, T> {
    #[inline]
    pub(super) fn new(values: &'a [T], rows: usize, columns: usize, stride: usize) -> Self {
        assert!(columns <= stride && rows.checked_mul(stride).is_some_and(|len| len <= values.len()));
        Self { first: values.as_ptr(), rows, columns, stride, borrow: PhantomData }
    }

    #[inline(always)]
    pub(super) fn rows(self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub(super) fn columns(self) -> usize {
        self.columns
    }

    /// Where a row starts, or would start if the grid went on: an address to prefetch.
    #[inline(always)]
    pub(super) fn address(self, row: usize) -> *const T {
        self.first.wrapping_add(row.wrapping_mul(self.stride))
    }

    #[inline(always)]
    pub(super) fn row(self, row: usize) -> &'a [T] {
        assert!(row < self.rows);
        // SAFETY: the row is one of those that the grid borrows.
        unsafe { &*slice_from_raw_parts(self.address(row), self.columns) }
    }

    #[inline(always)]
    pub(super) fn slice_rows(self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        Self { first: self.address(rows.start), rows: rows.len(), ..self }
    }

    #[inline(always)]
    pub(super) fn slice_columns(self, columns: Range<usize>) -> Self {
        assert!(columns.start <= columns.end && columns.end <= self.columns);
        Self { first: self.first.wrapping_add(columns.start), columns: columns.len(), ..self }
    }

    /// Cuts a grid of one row into rows of `columns` values.
    #[inline]
    pub(super) fn fold(self, columns: usize) -> Self {
        assert_eq!(self.rows, 1);
        Self { rows: self.columns / columns, columns, stride: columns, ..self }
    }
}

impl<'a> Grid<'a> {
    #[inline(always)]
    pub(super) fn bytes(self) -> Grid<'a, u8> {
        let Self { first, rows, columns, stride, .. } = self;
        Grid { first: first.cast(), rows, columns: 4 * columns, stride: 4 * stride, borrow: PhantomData }
    }
}

impl<'a> GridMut<'a> {
    #[inline]
    pub(super) fn new(values: &'a mut [f32], rows: usize, columns: usize, stride: usize) -> Self {
        Grid::new(values, rows, columns, stride);
        Self(Grid { first: values.as_mut_ptr(), rows, columns, stride, borrow: PhantomData })
    }

    #[inline(always)]
    pub(super) fn rows(&self) -> usize {
        self.0.rows
    }

    #[inline(always)]
    pub(super) fn columns(&self) -> usize {
        self.0.columns
    }

    #[inline(always)]
    pub(super) fn view(&self) -> Grid<'_> {
        self.0
    }

    #[inline(always)]
    pub(super) fn reborrow(&mut self) -> GridMut<'_> {
        GridMut(self.0)
    }

    #[inline(always)]
    pub(super) fn row(&mut self, row: usize) -> &mut [f32] {
        self.reborrow().into_row(row)
    }

    #[inline(always)]
    fn into_row(self, row: usize) -> &'a mut [f32] {
        assert!(row < self.0.rows);
        // SAFETY: the pointer came from a `&mut [f32]`, and this grid, which alone had the row, is consumed.
        unsafe { &mut *slice_from_raw_parts_mut(self.0.address(row).cast_mut(), self.0.columns) }
    }

    #[inline(always)]
    pub(super) fn slice_rows(&mut self, rows: Range<usize>) -> GridMut<'_> {
        GridMut(self.0.slice_rows(rows))
    }

    #[inline(always)]
    pub(super) fn slice_columns(&mut self, columns: Range<usize>) -> GridMut<'_> {
        GridMut(self.0.slice_columns(columns))
    }

    /// Splits off the first `count` rows, or as many as are left.
    #[inline]
    pub(super) fn take_rows(&mut self, count: usize) -> Self {
        let (all, count) = (self.0, count.min(self.0.rows));
        self.0 = all.slice_rows(count..all.rows);
        Self(all.slice_rows(0..count))
    }

    /// Splits off the first `count` columns, or as many as are left.
    #[inline]
    pub(super) fn take_columns(&mut self, count: usize) -> Self {
        let (all, count) = (self.0, count.min(self.0.columns));
        self.0 = all.slice_columns(count..all.columns);
        Self(all.slice_columns(0..count))
    }

    pub(super) fn row_blocks(mut self, rows: usize) -> impl Iterator<Item = Self> {
        iter::from_fn(move || (self.rows() > 0).then(|| self.take_rows(rows)))
    }

    pub(super) fn column_blocks(mut self, columns: usize) -> impl Iterator<Item = Self> {
        iter::from_fn(move || (self.columns() > 0).then(|| self.take_columns(columns)))
    }

    pub(super) fn into_rows(self) -> impl Iterator<Item = &'a mut [f32]> {
        self.row_blocks(1).map(|row| row.into_row(0))
    }

    /// As [`Grid::fold`].
    pub(super) fn fold(self, columns: usize) -> Self {
        Self(self.0.fold(columns))
    }

    pub(super) fn clear(&mut self) {
        self.reborrow().into_rows().for_each(|row| row.fill(0.0));
    }
}
