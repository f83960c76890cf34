//! Transposing a matrix, which most of a model's weights need on their way to the file.
//!
//! It goes in blocks of 8 by 8, which fit the cache and, for 4-byte elements, eight AVX2 registers.

/// Sets `out[row * row_len + column]` to `source[column * stride + row]`.
pub fn transpose<const SIZE: usize>(
    source: &[[u8; SIZE]],
    stride: usize,
    out: &mut [[u8; SIZE]],
    row_len: usize,
) {
    #[cfg(target_arch = "x86_64")]
    if let (4, Some(simd)) = (SIZE, pulp::x86::V3::try_new()) {
        let (source, _) = source.as_flattened().as_chunks();
        let (out, _) = out.as_flattened_mut().as_chunks_mut();
        return simd.vectorize(
            #[inline(always)]
            || {
                in_blocks(
                    source,
                    stride,
                    out,
                    row_len,
                    #[inline(always)]
                    |block| by_shuffles(simd, block),
                )
            },
        );
    }
    in_blocks(source, stride, out, row_len, |block| {
        std::array::from_fn(|r| std::array::from_fn(|c| block[c][r]))
    });
}

type Block<T> = [[T; 8]; 8];

#[inline(always)]
fn in_blocks<T: Copy>(
    source: &[T],
    stride: usize,
    out: &mut [T],
    row_len: usize,
    flip: impl Fn(Block<T>) -> Block<T>,
) {
    let rows = out.len() / row_len;
    let whole_rows = rows / 8 * 8;
    let whole_columns = row_len / 8 * 8;

    for column in (0..whole_columns).step_by(8) {
        for row in (0..whole_rows).step_by(8) {
            let corner = &source[column * stride + row..];
            let mut block = [[corner[0]; 8]; 8];
            for (c, line) in block.iter_mut().enumerate() {
                *line = *corner[c * stride..].first_chunk().expect("a whole block");
            }
            let target = &mut out[row * row_len + column..];
            for (r, line) in flip(block).iter().enumerate() {
                *target[r * row_len..]
                    .first_chunk_mut()
                    .expect("a whole block") = *line;
            }
        }
    }

    // The edges that no block covers.
    for row in 0..rows {
        let first_column = if row < whole_rows { whole_columns } else { 0 };
        for column in first_column..row_len {
            out[row * row_len + column] = source[column * stride + row];
        }
    }
}

/// Interleaves single elements, then pairs, then halves. Each step gives the low results, and the high ones.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn by_shuffles(simd: pulp::x86::V3, block: Block<[u8; 4]>) -> Block<[u8; 4]> {
    const LOW_HALVES: i32 = 0x20;
    const HIGH_HALVES: i32 = 0x31;
    let avx = simd.avx2;
    let singles = |x, y| {
        [
            avx._mm256_unpacklo_epi32(x, y),
            avx._mm256_unpackhi_epi32(x, y),
        ]
    };
    let pairs = |x, y| {
        [
            avx._mm256_unpacklo_epi64(x, y),
            avx._mm256_unpackhi_epi64(x, y),
        ]
    };
    let halves = |x, y| {
        [
            avx._mm256_permute2x128_si256::<LOW_HALVES>(x, y),
            avx._mm256_permute2x128_si256::<HIGH_HALVES>(x, y),
        ]
    };

    let [a, b, c, d, e, f, g, h]: [std::arch::x86_64::__m256i; 8] = pulp::cast(block);
    let [[a, b], [c, d], [e, f], [g, h]] =
        [singles(a, b), singles(c, d), singles(e, f), singles(g, h)];
    let [[a, b], [c, d], [e, f], [g, h]] = [pairs(a, c), pairs(b, d), pairs(e, g), pairs(f, h)];
    let [[a, e], [b, f], [c, g], [d, h]] = [halves(a, e), halves(b, f), halves(c, g), halves(d, h)];
    pulp::cast([a, b, c, d, e, f, g, h])
}
