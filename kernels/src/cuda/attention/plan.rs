//! Dividing a step's attention among blocks and passes. Nothing here touches the device.

use crate::{
    Mla,
    cuda::{batch::KeyPass, tables::SequenceRows},
};

/// Starting on a row costs a block about as much as this many tiles.
const ROW_COST: usize = 2;
/// A block runs over by up to one part in this many, if that saves cutting a row.
const OVERRUN_PARTS: usize = 24;
pub(super) const PIECE_WORDS: usize = 4;
/// A row that is cut by its own length alone has at most this many pieces, and all but its last have this many keys.
pub(super) const MAX_OWN_PIECES: usize = 8;
const MIN_OWN_PIECE_KEYS: usize = 512;

/// One key takes a block of `decode_narrow.cu` as long as so many of a chunk's multiplications take a processor.
const DECODE_KEY_COST: usize = 75_000;

/// A segment's keys are padded with zeros to a multiple of this, which every tile of keys divides.
pub(super) const SEGMENT_ALIGNMENT: usize = 128;
pub(super) const SEGMENT_WORDS: usize = 8;

/// The decodes' contexts, cut into *pieces*. Each block takes a run of pieces, and each row has one.
#[derive(Default)]
pub(super) struct Split {
    /// The first piece of each block that has any, or that precedes one that has.
    pub(super) block_starts: Vec<u32>,
    pub(super) row_starts: Vec<u32>,
    /// A row, its first key, the key after its last, and where the row's pages start in the page table. There are at
    /// most as many as blocks and rows together.
    pub(super) pieces: Vec<[u32; PIECE_WORDS]>,
}

/// Lays the rows' tiles of `tile` keys end to end, and gives each block about an equal stretch.
pub(super) fn split(decodes: &[SequenceRows], tile: usize, blocks: usize) -> Split {
    let total: usize = decodes.iter().map(|decode| ROW_COST + (decode.start + 1).div_ceil(tile)).sum();
    let (stretch, mut split, mut at) = (total.div_ceil(blocks), Split::default(), 0);
    for &SequenceRows { first_row: row, start, pages, .. } in decodes {
        let length = start + 1;
        split.row_starts.push(split.pieces.len() as u32);
        at += ROW_COST;
        let mut first = 0;
        while first < length {
            let (room, left) = (stretch - at % stretch, (length - first).div_ceil(tile));
            let end = if left <= room + stretch / OVERRUN_PARTS { length } else { first + room * tile };
            split.block_starts.resize(at / stretch + 1, split.pieces.len() as u32);
            split.pieces.push([row, first, end, pages].map(|number| number as u32));
            (first, at) = (end, at + room.min(left));
        }
    }
    split
}

/// As [`split`], but where a row is cut depends on no other row. There may be [`MAX_OWN_PIECES`] for each.
pub(super) fn split_each_alone(decodes: &[SequenceRows], tile: usize, blocks: usize) -> Split {
    let mut split = Split::default();
    for &SequenceRows { first_row: row, start, pages, .. } in decodes {
        let length = start + 1;
        let keys = length.div_ceil(MAX_OWN_PIECES).max(MIN_OWN_PIECE_KEYS).next_multiple_of(tile);
        split.row_starts.push(split.pieces.len() as u32);
        let piece = |first: usize| [row, first, length.min(first + keys), pages].map(|number| number as u32);
        split.pieces.extend((0..length).step_by(keys).map(piece));
    }
    let cost = |&[_, first, end, _]: &[u32; PIECE_WORDS]| ROW_COST + ((end - first) as usize).div_ceil(tile);
    let (stretch, mut at) = (split.pieces.iter().map(cost).sum::<usize>().div_ceil(blocks), 0);
    for (index, piece) in split.pieces.iter().enumerate() {
        split.block_starts.resize(at / stretch + 1, index as u32);
        at += cost(piece);
    }
    split
}

/// How many of its `blocks` the decodes' attention keeps while the chunks' runs on the other processors, so that both
/// end together. It is at least half, since the chunks' products are slow for as long as any processor is missing.
pub(super) fn decode_blocks(
    blocks: usize,
    mla: Mla,
    heads: usize,
    decodes: &[SequenceRows],
    chunks: &[SequenceRows],
) -> usize {
    let chunk_cost = |&SequenceRows { start, rows, .. }: &SequenceRows| {
        let expanding = (start + rows) * mla.latent * (mla.nope + mla.value);
        heads * (expanding + rows * (start + rows.div_ceil(2)) * (mla.nope + mla.rope + mla.value))
    };
    let own = DECODE_KEY_COST * decodes.iter().map(|decode| decode.start + 1).sum::<usize>();
    let all = own + chunks.iter().map(chunk_cost).sum::<usize>();
    (blocks * own / all.max(1)).max(blocks.div_ceil(2))
}

/// A run of one sequence's keys, and the rows of its chunk that see any of them. It mirrors the kernels' `Segment`.
pub(super) struct Segment {
    first_row: usize,
    rows: usize,
    /// Row `i` sees keys up to `lead + i`, both counted within the segment.
    lead: usize,
    first_key: usize,
    keys: usize,
    pages: usize,
    /// Where its keys and its tiles of queries start among those of its pass.
    key_offset: usize,
    tile_offset: usize,
}

impl Segment {
    pub(super) fn words(&self) -> [u32; SEGMENT_WORDS] {
        [self.first_row, self.rows, self.lead, self.first_key, self.keys, self.pages, self.key_offset, self.tile_offset]
            .map(|number| number as u32)
    }
}

/// With a `window`, a chunk is one segment, which starts at the last multiple of `alignment` before the first key in
/// sight. Its "pages" are its state slot.
pub(super) fn passes(
    chunks: &[SequenceRows],
    room: usize,
    query_tile: usize,
    window: Option<usize>,
    alignment: usize,
) -> (Vec<KeyPass>, Vec<Segment>) {
    let (mut passes, mut segments) = (Vec::<KeyPass>::new(), Vec::new());
    for chunk in chunks {
        let end = chunk.start + chunk.rows;
        let (first, pages) = match window {
            Some(window) => ((chunk.start + 1).saturating_sub(window) / alignment * alignment, chunk.state_slot),
            None => (0, chunk.pages),
        };
        for first_key in (first..end).step_by(room) {
            let (keys, blind) = (room.min(end - first_key), first_key.saturating_sub(chunk.start));
            let (rows, padded) = (chunk.rows - blind, keys.next_multiple_of(SEGMENT_ALIGNMENT));
            let empty = KeyPass { segments: segments.len()..segments.len(), keys: 0, query_tiles: 0 };
            let mut pass = passes.pop_if(|pass| pass.keys + padded <= room).unwrap_or(empty);
            segments.push(Segment {
                first_row: chunk.first_row + blind,
                rows,
                lead: chunk.start + blind - first_key,
                first_key,
                keys,
                pages,
                key_offset: pass.keys,
                tile_offset: pass.query_tiles,
            });
            pass.segments.end += 1;
            pass.keys += padded;
            pass.query_tiles += rows.div_ceil(query_tile);
            passes.push(pass);
        }
    }
    (passes, segments)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decodes(lengths: &[usize]) -> Vec<SequenceRows> {
        let decode =
            |(row, length)| SequenceRows { first_row: row, rows: 1, start: length - 1, pages: 7 * row, state_slot: 0 };
        lengths.iter().enumerate().map(decode).collect()
    }

    #[test]
    fn pieces_cover_every_key_once_and_load_the_blocks_evenly() {
        let lengths = [1, 32, 33, 100_000, 5, 4096, 1];
        for blocks in [1, 3, 264, 10_000] {
            let Split { mut block_starts, row_starts, pieces } = split(&decodes(&lengths), 32, blocks);
            assert!(block_starts.len() <= blocks && pieces.len() <= blocks + lengths.len());
            for (row, &length) in lengths.iter().enumerate() {
                let own = pieces[row_starts[row] as usize..].iter().take_while(|piece| piece[0] == row as u32);
                let covered = own.fold(0, |next, &[_, first, end, pages]| {
                    assert!(first == next && first < end && (first as usize).is_multiple_of(32));
                    assert_eq!(pages as usize, 7 * row);
                    end
                });
                assert_eq!(covered as usize, length);
            }
            block_starts.push(pieces.len() as u32);
            let fair = lengths.iter().sum::<usize>() / blocks + 32 * (1 + 3 * lengths.len() / blocks);
            let fair = fair + fair / OVERRUN_PARTS;
            for run in block_starts.windows(2) {
                let keys: u32 = pieces[run[0] as usize..run[1] as usize].iter().map(|piece| piece[2] - piece[1]).sum();
                assert!(keys as usize <= fair, "{keys} keys in one of {blocks} blocks");
            }
        }
    }

    #[test]
    fn a_row_that_is_cut_alone_has_the_same_pieces_in_any_batch() {
        let lengths = [1, 512, 513, 100_000, 5, 4097];
        for blocks in [1, 3, 264] {
            let Split { block_starts, row_starts, pieces } = split_each_alone(&decodes(&lengths), 64, blocks);
            assert!(block_starts.len() <= blocks && block_starts[0] == 0 && block_starts.is_sorted());
            assert_eq!(row_starts, [0, 1, 2, 4, 12, 13]);
            let alone = lengths.iter().flat_map(|&length| split_each_alone(&decodes(&[length]), 64, 7).pieces);
            assert!(pieces.iter().map(|piece| [piece[1], piece[2]]).eq(alone.map(|piece| [piece[1], piece[2]])));
            assert_eq!(pieces.iter().map(|piece| (piece[2] - piece[1]) as usize).sum::<usize>(), lengths.iter().sum());
        }
    }

    #[test]
    fn rows_that_about_fill_a_block_each_are_not_cut() {
        let Split { block_starts, pieces, .. } = split(&decodes(&[4096; 128]), 64, 132);
        assert_eq!(block_starts, Vec::from_iter(0..128));
        assert!(pieces.iter().all(|piece| piece[1..3] == [0, 4096]));
    }

    #[test]
    fn decodes_give_up_blocks_as_the_chunks_grow_but_keep_half() {
        let mla = Mla { latent: 512, nope: 128, rope: 64, value: 128, indexer: None };
        let blocks = |rows| {
            let chunk = SequenceRows { first_row: 124, rows, start: 0, pages: 0, state_slot: 0 };
            decode_blocks(132, mla, 16, &decodes(&[2200; 124]), &[chunk])
        };
        assert_eq!([0, 64, 1024, 8192].map(blocks), [132, 131, 106, 66]);
    }

    #[test]
    fn passes_show_each_row_exactly_its_past_in_order() {
        let chunk = |first_row, rows, start| SequenceRows { first_row, rows, start, pages: first_row, state_slot: 0 };
        let chunks = [chunk(0, 10, 0), chunk(10, 300, 900), chunk(310, 1, 512), chunk(311, 100, 3)];
        let (passes, segments) = passes(&chunks, 512, 64, None, 1);
        let mut seen = [0; 411];
        for pass in &passes {
            let own = &segments[pass.segments.clone()];
            assert!(pass.keys <= 512 && own.windows(2).all(|pair| pair[0].pages != pair[1].pages));
            for segment in own {
                for row in 0..segment.rows {
                    assert_eq!(seen[segment.first_row + row], segment.first_key);
                    seen[segment.first_row + row] += segment.keys.min(segment.lead + row + 1);
                }
            }
        }
        assert!(chunks.iter().flat_map(|chunk| chunk.start + 1..=chunk.start + chunk.rows).eq(seen));
    }
}
