//! The public interface, as a program uses it.

use std::sync::{Arc, Mutex};
use tf2lite::{
    Array, Calibration, CheckOptions, CustomOp, CustomOpRule, DType, DiagnosticCode, ErrorKind,
    Options, Outputs, Phase, Progress, Quantize, Source, Stage, TensorType,
};

const UNKNOWN_OP: &str = r#"
    node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }
    node { name: "y" op: "Acme" input: "x" attr { key: "taps" value { i: 7 } } }"#;

fn digits() -> Source {
    Source::open("models/digits").unwrap()
}

#[test]
fn a_path_a_writer_and_memory_get_the_same_bytes() {
    let model = digits().convert(&Options::default()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.tflite");
    let mut streamed = Vec::new();
    model.save(&path).unwrap();
    model.write_to(&mut streamed).unwrap();
    assert_eq!(streamed.len() as u64, model.report().bytes);
    assert!(streamed == model.to_bytes() && streamed == std::fs::read(path).unwrap());
}

#[test]
fn errors_have_kinds() {
    let kind = |source: &Source, options: &Options| {
        source.convert(options).err().map(|error| error.kind())
    };
    let mut options = Options::default();
    assert_eq!(
        Source::open("models/nowhere")
            .err()
            .map(|error| error.kind()),
        Some(ErrorKind::Io)
    );
    assert_eq!(
        kind(
            &Source::from_bytes(vec![0x0a, 0xff, 0x01]).unwrap(),
            &options
        ),
        Some(ErrorKind::InvalidModel)
    );
    assert_eq!(
        kind(&Source::from_bytes(UNKNOWN_OP.into()).unwrap(), &options),
        Some(ErrorKind::Unsupported)
    );
    options.signatures.push("classify".into());
    assert_eq!(kind(&digits(), &options), Some(ErrorKind::InvalidOptions));
}

#[test]
fn a_rule_defines_a_custom_op() {
    let mut options = Options::default();
    options
        .custom_op_rules
        .push(CustomOpRule::for_op("Acme", |call| {
            let output = TensorType::new(
                DType::I32,
                Some(vec![call.int("taps")?, call.inputs().len() as i64]),
            );
            Ok(CustomOp::new(
                "AcmeV2",
                vec![output],
                b"option bytes".into(),
            ))
        }));
    let model = Source::from_bytes(UNKNOWN_OP.into())
        .unwrap()
        .convert(&options)
        .unwrap();
    let text = Source::from_bytes(model.to_bytes())
        .unwrap()
        .graph_text(&options)
        .unwrap();
    assert!(
        text.contains(
            r#"int32[7,1] = CUSTOM(%0) custom_code="AcmeV2" custom_options="option bytes""#
        ),
        "{text}"
    );
}

#[test]
fn a_composite_rule_comes_first_and_may_decline() {
    let convert = |name: &'static str| {
        let mut options = Options::default();
        options.custom_op_rules.push(CustomOpRule::for_composite(
            "addons:MaxUnpooling2D",
            move |call| {
                Ok(CustomOp::new(
                    call.text(name)?,
                    call.outputs().unwrap().to_vec(),
                    call.flexbuffer(),
                ))
            },
        ));
        Source::open("models/segnet")
            .unwrap()
            .convert(&options)
            .unwrap()
            .report()
            .clone()
    };
    assert_eq!(convert("padding").custom_ops[0].name, "SAME");
    let declined = convert("flavour");
    assert!(
        declined.custom_ops.is_empty()
            && declined.warnings[0]
                .message
                .contains("'flavour' is missing")
    );
}

#[test]
fn calibration_from_an_iterator() {
    let image = |seed: usize| {
        (0..256)
            .map(|pixel| (pixel * seed % 7) as f32 / 6.0)
            .collect::<Vec<_>>()
    };
    let samples = move || {
        (1..5).map(move |seed| {
            Ok(vec![(
                "image".into(),
                Array::from_f32(&[1, 16, 16, 1], &image(seed)).unwrap(),
            )])
        })
    };
    let mut options = Options::default();
    options.quantize = Some(Quantize::Int8);
    options.input_type = Some(DType::U8);
    options.calibration = Some(Calibration::from_fn(samples));
    let report = digits().convert(&options).unwrap().report().clone();
    assert_eq!(report.signatures[0].inputs[0].dtype, DType::U8);
    assert!(report.accuracy.unwrap().worst_snr_db() > 15.0);
}

#[test]
fn every_number_of_rewrites_gives_a_right_model() {
    let source = digits();
    let mut options = Options::default();
    let mut counts = Vec::new();
    for limit in [0, 1, 5, 10, 1000] {
        options.max_rewrites = Some(limit);
        let model = source.convert(&options).unwrap();
        let converted = Source::from_bytes(model.to_bytes()).unwrap();
        assert!(
            tf2lite::verify(&source, &converted, &CheckOptions::default())
                .unwrap()
                .worst_snr_db()
                > 80.0
        );
        assert_eq!(
            model.report().warnings.len(),
            usize::from((1..1000).contains(&limit))
        );
        counts.push(model.report().ops.values().sum::<usize>());
    }
    assert!(
        counts.is_sorted_by(|a, b| a >= b) && counts[0] > 2 * counts[4],
        "{counts:?}"
    );
}

#[test]
fn a_dump_shows_its_stage() {
    let dump = |stage| digits().dump(&Options::default(), stage).unwrap();
    assert!(
        dump(Stage::Legalize).contains("BATCH_MATMUL")
            && !dump(Stage::Optimize).contains("BATCH_MATMUL")
    );
    assert!(dump(Stage::Conform).contains("fused_activation_function=RELU6"));
}

fn calibrated() -> Options {
    let mut options = Options::default();
    options.quantize = Some(Quantize::Int8);
    options.calibration = Some(Calibration::from_path("models/digits-calibration.npz"));
    options
}

#[test]
fn progress_names_its_phase() {
    let reports = Arc::new(Mutex::new(Vec::new()));
    let log = reports.clone();
    let mut options = calibrated();
    options.progress = Some(Progress::new(move |phase, done, total| {
        log.lock().unwrap().push((phase, done, total))
    }));
    let model = digits().convert(&options).unwrap();

    let reports = reports.lock().unwrap();
    let samples = model.report().calibration_samples;
    assert_eq!(reports[0].0, Phase::Converting);
    assert!(
        reports.contains(&(Phase::Calibrating, samples, Some(samples))),
        "{reports:?}"
    );
}

#[test]
fn a_cancelled_conversion_leaves_no_file() {
    let mut options = calibrated();
    let cancellation = options.cancellation.clone();
    options.progress = Some(Progress::new(move |phase, _, _| {
        if phase == Phase::Calibrating {
            cancellation.cancel();
        }
    }));
    let folder = tempfile::tempdir().unwrap();
    let mut outputs = Outputs::default();
    outputs.model = Some(folder.path().join("model.tflite"));

    let error = digits().convert_to(&options, &outputs).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Cancelled);
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_program_can_tell_warnings_apart() {
    let mut options = calibrated();
    options.keep_float.push("no_such_node".into());
    let model = digits().convert(&options).unwrap();
    let codes: Vec<_> = model
        .report()
        .warnings
        .iter()
        .map(|warning| warning.code)
        .collect();
    assert_eq!(codes, [DiagnosticCode::NoEffect]);
}
