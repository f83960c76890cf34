//! Layers that turn words, numbers or ranges into indices, and indices into vectors.

use crate::compose::indexing::one_hot;
use crate::compose::lookup::Table;
use crate::keras::layer::Version;
use crate::keras::prelude::*;

/// What a table gives for a key that it lacks.
const MISSING: i64 = -1;

pub fn rows() -> Vec<Row> {
    vec![
        layer("CategoryEncoding", |b, call| {
            let indices = call.int_tensor(b, "x")?;
            encoded(b, call, indices, call.int("num_tokens")?, "multi_hot")
        })
        .taking("x count_weights")
        .synonyms("num_tokens=max_tokens"),
        layer("Discretization", discretize).ignoring("num_bins epsilon"),
        layer("IntegerLookup StringLookup", look_up)
            .weights(stored_parts)
            .ignoring(
                "encoding vocabulary_size vocabulary_dtype has_input_vocabulary salt idf_weights",
            ),
    ]
}

/// Indices below `depth`, in the layer's `output_mode`.
fn encoded(
    b: &mut Builder,
    call: &Call,
    mut indices: Value,
    depth: i64,
    default_mode: &str,
) -> Result<Value> {
    call.refuse("sparse")?;
    let mode = call.text_or("output_mode", default_mode)?;
    if mode == "int" {
        return b.cast(indices, index_dtype(call));
    }
    let rank = b.rank(indices)?;
    if mode == "one_hot" && rank > 1 && b.dims(indices)?[rank - 1].is(1) {
        indices = b.squeeze(indices, &[-1])?;
    }
    let dtype = call.float_dtype();
    let operands = [
        indices,
        b.int(depth),
        b.scalar(dtype, 1.0),
        b.scalar(dtype, 0.0),
    ];
    let mut hot = one_hot(b, operands, -1)?;

    let token_axis = [i64::from(rank > 1)];
    match mode.as_str() {
        "one_hot" => Ok(hot),
        "multi_hot" | "binary" => b.reduce(Code::ReduceMax, hot, &token_axis, false),
        "count" | "tf_idf" => {
            if let Some(weights) = call.tensor_as(b, "count_weights", dtype)? {
                let weights = b.expand_dims(weights, -1)?;
                hot = b.mul(hot, weights)?;
            }
            b.reduce(Code::Sum, hot, &token_axis, false)
        }
        other => bail!("'{other}' is no 'output_mode'"),
    }
}

fn discretize(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call
        .tensor_as(b, "x", DType::F32)?
        .context("it has no input")?;
    let boundaries = call
        .arg("bin_boundaries")
        .to_tensor(DType::F32)
        .context("it has no 'bin_boundaries'\ncall its adapt, and save the model again")?;
    let bins = b.emit(
        Code::Bucketize,
        &[x],
        attrs![BOUNDARIES = boundaries.values::<f32>().into_owned()],
    )?;
    encoded(b, call, bins, boundaries.len() as i64 + 1, "int")
}

fn stored_parts(layer: &Layer) -> Vec<&'static str> {
    let is_weighted = layer.options.get("output_mode").text() == Some("tf_idf");
    Layer::those_present(&[
        ("vocabulary", layer.options.get("vocabulary").is_none()),
        ("idf_weights", is_weighted),
    ])
}

/// The indices start with one for the mask, if the layer gives indices and has one, and then those for unknown tokens.
struct Vocabulary {
    tokens: Tensor,
    mask_token: Option<Tensor>,
    unknown_token: Tensor,
    first_unknown: i64,
    unknown_count: i64,
}

impl Vocabulary {
    fn of(call: &Call) -> Result<Vocabulary> {
        let dtype = if call.layer.class == "StringLookup" {
            DType::String
        } else {
            DType::I64
        };
        let token = |name| -> Result<Option<Tensor>> {
            if call.arg(name).is_none() {
                return Ok(None);
            }
            let token = call.arg(name).to_tensor(dtype)?;
            ensure!(token.len() == 1, "its '{name}' must be one token");
            Ok(Some(token.reshaped(&[])))
        };
        let listed = match call.stored_weight("vocabulary") {
            Some(lines) => from_lines(lines, dtype)?,
            None if call.arg("vocabulary").text().is_some() => unsupported!(
                "its vocabulary is a file outside the model\ngive the layer a list, and save the model again"
            ),
            None if call.arg("vocabulary").is_none() => bail!("it has no vocabulary"),
            None => call.arg("vocabulary").to_tensor(dtype)?,
        };
        let mask_token = token("mask_token")?;
        let unknown_token = token("oov_token")?.unwrap_or_else(|| Tensor::zeros(dtype, &[]));

        // A list may or may not start with the special tokens.
        let unknown_count = call.int_or("num_oov_indices", 1)?;
        let is_special = |&place: &usize| {
            let own = listed.take(&[], 1, [place]);
            Some(&own) == mask_token.as_ref() || unknown_count > 0 && own == unknown_token
        };
        let start = (0..listed.len()).take_while(is_special).count();
        let first_unknown =
            i64::from(mask_token.is_some() && call.text_or("output_mode", "int")? == "int");
        ensure!(
            (0..=1 << 24).contains(&unknown_count),
            "its 'num_oov_indices' is out of range"
        );
        Ok(Vocabulary {
            tokens: listed.take(&[listed.len() - start], listed.len() - start, [start]),
            mask_token,
            unknown_token,
            first_unknown,
            unknown_count,
        })
    }

    fn first_token(&self) -> i64 {
        self.first_unknown + self.unknown_count
    }

    fn indices(&self) -> Tensor {
        Tensor::vector((self.first_token()..).take(self.tokens.len()).collect())
    }
}

fn from_lines(lines: &Tensor, dtype: DType) -> Result<Tensor> {
    if lines.dtype() != DType::String || dtype == DType::String {
        ensure!(
            lines.dtype() == dtype,
            "its vocabulary is of {}",
            lines.dtype()
        );
        return Ok(lines.clone());
    }
    let number = |line: &bytes::Bytes| String::from_utf8_lossy(line).parse::<i64>();
    Ok(Tensor::vector(
        lines
            .strings()
            .iter()
            .map(number)
            .collect::<Result<_, _>>()
            .context("its vocabulary")?,
    ))
}

/// The mask's entry comes after the vocabulary's.
fn find(
    b: &mut Builder,
    call: &Call,
    x: Value,
    entries: [Tensor; 2],
    mask_entry: Option<[Tensor; 2]>,
    default: Tensor,
) -> Result<Value> {
    let [keys, values] = match mask_entry {
        Some(extra) => [0, 1].map(|side| {
            Tensor::join(
                &[entries[side].clone(), extra[side].clone()],
                &[entries[side].len() + 1],
                [(0, 0, entries[side].len()), (1, 0, 1)],
            )
        }),
        None => entries,
    };
    let mut tables = call.importer.tables.borrow_mut();
    let mut table = Table::new(
        call.layer.name.clone(),
        tables.len(),
        keys.dtype(),
        values.dtype(),
    );
    let wanted = b.cast(x, keys.dtype())?;
    table.fill(keys, values)?;
    let default = b.constant(default);
    let found = table.look_up(b, wanted, default)?;
    tables.push(table);
    Ok(found)
}

fn look_up(b: &mut Builder, call: &Call) -> Result<Value> {
    let x = call.get::<Masked>("x")?.value;
    let vocabulary = Vocabulary::of(call)?;
    let hashes_integers = call.text_or("oov_method", "floormod")? != "floormod";
    let is_padded = call.flag("pad_to_max_tokens")?;
    let most_tokens = call.optional::<i32>("max_tokens")?.filter(|_| is_padded);
    call.refuse("sparse")?;
    if call.flag("invert")? {
        return tokens_of(b, call, x, vocabulary);
    }

    let mut indices = indices_of(b, call, x, &vocabulary)?;
    if vocabulary.unknown_count > 1 {
        if hashes_integers || b.dtype(x) == DType::String {
            unsupported!(
                "it hashes unknown tokens, which no builtin op does\ngive it one index for them, or look them up in the app"
            );
        }
        indices = with_missing_in_buckets(b, x, indices, &vocabulary)?;
    }

    let token_count = vocabulary.first_token() + vocabulary.tokens.len() as i64;
    let depth = most_tokens.map_or(token_count, i64::from);
    let y = encoded(b, call, indices, depth, "int")?;
    match call.optional_weight(b, "idf_weights", call.float_dtype())? {
        Some(weights) => b.mul(y, weights),
        None => Ok(y),
    }
}

fn tokens_of(
    b: &mut Builder,
    call: &Call,
    indices: Value,
    vocabulary: Vocabulary,
) -> Result<Value> {
    ensure!(
        call.text_or("output_mode", "int")? == "int",
        "an inverted lookup must give indices"
    );
    let entries = [vocabulary.indices(), vocabulary.tokens];
    let mask_entry = vocabulary
        .mask_token
        .map(|token| [Tensor::scalar(0i64), token]);
    find(
        b,
        call,
        indices,
        entries,
        mask_entry,
        vocabulary.unknown_token,
    )
}

/// An unknown token gets `MISSING`, unless there is just one index for such tokens.
fn indices_of(
    b: &mut Builder,
    call: &Call,
    tokens: Value,
    vocabulary: &Vocabulary,
) -> Result<Value> {
    // Outside `int`, the mask's index is one that no class has.
    let mask_index = if vocabulary.first_unknown > 0 {
        0
    } else {
        i64::from(i32::MAX)
    };
    let mask_token = vocabulary.mask_token.clone();
    let mask_entry = mask_token.map(|token| [token, Tensor::scalar(mask_index)]);
    let default = if vocabulary.unknown_count == 1 {
        vocabulary.first_unknown
    } else {
        MISSING
    };
    let entries = [vocabulary.tokens.clone(), vocabulary.indices()];
    find(
        b,
        call,
        tokens,
        entries,
        mask_entry,
        Tensor::scalar(default),
    )
}

fn with_missing_in_buckets(
    b: &mut Builder,
    tokens: Value,
    indices: Value,
    vocabulary: &Vocabulary,
) -> Result<Value> {
    let numbers = b.cast(tokens, DType::I64)?;
    let bucket = b.floor_mod(numbers, vocabulary.unknown_count)?;
    let bucket = b.add(bucket, vocabulary.first_unknown)?;
    let is_missing = b.equal(indices, MISSING)?;
    b.select(is_missing, bucket, indices)
}

fn index_dtype(call: &Call) -> DType {
    match call.layer.compute_dtype {
        Some(dtype @ (DType::I32 | DType::I64)) => dtype,
        _ if call.layer.class == "Discretization" && call.version() >= Version::Keras3 => {
            DType::I32
        }
        _ => DType::I64,
    }
}
