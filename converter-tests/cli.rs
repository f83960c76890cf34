//! The command, as a person or a script runs it.

use serde_json::Value;
use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};
use tempfile::TempDir;

const SAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/models/digits-calibration.npz");
const DIGITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/models/digits");

struct Run {
    code: Option<i32>,
    out: String,
    err: String,
}

impl Run {
    fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap()
    }
}

fn command(folder: &TempDir, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tf2lite"));
    command.current_dir(folder).args(arguments);
    command
}

fn run(folder: &TempDir, arguments: &[&str]) -> Run {
    let Output {
        status,
        stdout,
        stderr,
    } = command(folder, arguments).output().unwrap();
    Run {
        code: status.code(),
        out: String::from_utf8(stdout).unwrap(),
        err: String::from_utf8(stderr).unwrap(),
    }
}

fn read(folder: &TempDir, name: &str) -> Vec<u8> {
    fs::read(folder.path().join(name)).unwrap()
}

fn files(folder: &TempDir) -> Vec<String> {
    fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

#[test]
fn success_is_a_few_lines_or_nothing_or_json() {
    let folder = TempDir::new().unwrap();
    let plain = run(&folder, &["convert", DIGITS]);
    assert_eq!(plain.code, Some(0));
    assert_eq!(plain.out.lines().count(), 3);
    assert!(
        plain.out.contains("image: float32 [?, 16, 16, 1]"),
        "{}",
        plain.out
    );
    assert_eq!(files(&folder), ["digits.tflite"]);

    assert_eq!(run(&folder, &["convert", DIGITS, "--quiet"]).out, "");

    let arguments = ["convert", DIGITS, "--json", "--shape", "image=2,16,16,1"];
    let json = run(&folder, &arguments).json();
    let output = &json["signatures"][0]["outputs"][0];
    assert_eq!(output["shape"], serde_json::json!([2, 10]));
    assert_eq!(json["bytes"], read(&folder, "digits.tflite").len());
}

#[test]
fn the_bytes_do_not_depend_on_the_threads() {
    let folder = TempDir::new().unwrap();
    for threads in ["1", "7"] {
        let arguments = [
            "convert",
            DIGITS,
            "-o",
            threads,
            "--threads",
            threads,
            "--quantize",
            "dynamic",
        ];
        assert_eq!(run(&folder, &arguments).code, Some(0));
    }
    assert!(read(&folder, "1") == read(&folder, "7"));
}

#[test]
fn wrong_usage_exits_with_2_and_a_bad_model_with_1() {
    let folder = TempDir::new().unwrap();
    for flags in [
        &["--shape", "image"][..],
        &["--shape", "imgae=1,16,16,1"],
        &["--frobnicate"],
        &["--quantize", "int8"],
        &[
            "--quantize",
            "int8",
            "--default-range",
            "-1,1",
            "--min-snr",
            "nan",
        ],
    ] {
        assert_eq!(
            run(&folder, &[&["convert", DIGITS], flags].concat()).code,
            Some(2),
            "{flags:?}"
        );
    }

    let arguments = ["convert", DIGITS, "--shape", "image=1,16,16,3,2", "--json"];
    let failed = run(&folder, &arguments);
    assert_eq!(failed.code, Some(1), "{}", failed.err);
    assert_eq!(failed.json()["error"]["kind"], "invalid_model");
    assert!(failed.err.contains("conv2d"), "{}", failed.err);
    assert!(failed.err.lines().count() <= 5, "{}", failed.err);
    assert!(files(&folder).is_empty());
}

#[test]
fn common_slips_are_named() {
    let folder = TempDir::new().unwrap();
    let misspelt = DIGITS.trim_end_matches('s');
    for (arguments, code, words) in [
        (&[DIGITS][..], 2, "try: tf2lite convert"),
        (&["convert", DIGITS, "new.tflite"], 2, "with -o"),
        (&["convert", misspelt], 1, "did you mean 'digits'?"),
        (
            &["convert", DIGITS, "-o", "missing/new.tflite"],
            1,
            "create its folder first",
        ),
        (&["convert", DIGITS, "-o", "."], 1, "it is a folder"),
        (
            &["diff", DIGITS, DIGITS, "--html", "missing/page.html"],
            2,
            "create its folder first",
        ),
        (
            &["convert", DIGITS, "--outputs", "softmax"],
            2,
            "`tf2lite inspect` lists",
        ),
        (
            &["convert", DIGITS, "--outputs", "sequential/dense/Matmul"],
            2,
            "did you mean 'sequential/dense/MatMul'?",
        ),
        (
            &["convert", DIGITS, "--outputs", "MatMul"],
            2,
            "several nodes",
        ),
        (
            &["convert", DIGITS, "--shape", "16,16,1"],
            1,
            "check --shape",
        ),
        (&["--json", "convert", DIGITS], 2, "'convert --json' exists"),
        (
            &["convert", DIGITS, "--shape", "image=1,16,16,3"],
            0,
            "last size of 'image', which the model fixes at 1",
        ),
    ] {
        let done = run(&folder, arguments);
        assert!(
            done.code == Some(code) && done.err.contains(words),
            "{arguments:?}: {}",
            done.err
        );
    }
}

#[test]
fn a_failure_leaves_the_old_file_whole() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("old.tflite"), "precious").unwrap();
    assert_eq!(
        run(&folder, &["convert", "nowhere", "-o", "old.tflite"]).code,
        Some(1)
    );

    let unwritable = run(&folder, &["convert", DIGITS, "-o", "missing/new.tflite"]);
    assert_eq!(unwritable.code, Some(1));
    assert!(unwritable.err.contains("missing/new.tflite"));

    assert_eq!(read(&folder, "old.tflite"), b"precious");
    assert_eq!(files(&folder), ["old.tflite"]);
}

#[cfg(unix)]
#[test]
fn running_out_of_room_while_writing_leaves_it_whole_too() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("old.tflite"), "precious").unwrap();
    let script = r#"trap '' XFSZ; ulimit -f 8; exec "$0" convert "$1" -o old.tflite"#;
    let output = Command::new("sh")
        .current_dir(&folder)
        .args(["-c", script, env!("CARGO_BIN_EXE_tf2lite"), DIGITS])
        .output()
        .unwrap();

    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write old.tflite"));
    assert_eq!(read(&folder, "old.tflite"), b"precious");
    assert_eq!(files(&folder), ["old.tflite"]);
}

#[test]
fn the_output_may_not_be_the_input() {
    let folder = TempDir::new().unwrap();
    run(&folder, &["convert", DIGITS]);
    let before = read(&folder, "digits.tflite");

    let arguments = [
        "convert",
        "digits.tflite",
        "-o",
        "./digits.tflite",
        "--quantize",
        "dynamic",
    ];
    assert_eq!(run(&folder, &arguments).code, Some(2));
    assert!(read(&folder, "digits.tflite") == before);
}

#[test]
fn a_reader_that_has_gone_is_no_error() {
    let folder = TempDir::new().unwrap();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);

    let output = command(&folder, &["convert", DIGITS, "--dump-after", "legalize"])
        .stdout(writer)
        .stderr(Stdio::piped())
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(0));
    assert_eq!(output.stderr, b"");
    assert_eq!(files(&folder).len(), 1);
}

#[test]
fn timings_name_the_passes() {
    let timings = run(&TempDir::new().unwrap(), &["convert", DIGITS, "--timings"]).err;
    for pass in [
        "read", "legalize", "simplify", "expand", "quantize", "write",
    ] {
        assert!(timings.contains(pass), "{timings}");
    }
}

#[test]
fn the_manual_lists_the_ops_that_convert() {
    check_table("docs/ops.md", &["ops", "--markdown"]);
    check_table("docs/jax.md", &["ops", "--stablehlo", "--markdown"]);
    check_table("docs/keras.md", &["ops", "--keras", "--markdown"]);
}

fn check_table(page: &str, arguments: &[&str]) {
    let table = run(&TempDir::new().unwrap(), arguments).out;
    let path = &Path::new(env!("CARGO_MANIFEST_DIR")).join(page);
    let page = fs::read_to_string(path).unwrap();
    let (introduction, listed) = page.split_at(page.find("| Family").unwrap());
    if std::env::var_os("UPDATE_SNAPSHOTS").is_some() {
        return fs::write(path, format!("{introduction}{table}")).unwrap();
    }
    assert_eq!(listed, table, "run `UPDATE_SNAPSHOTS=1 cargo test`");
}

#[test]
fn the_only_input_needs_no_name() {
    let folder = TempDir::new().unwrap();
    run(&folder, &["convert", DIGITS]);
    for source in [DIGITS, "digits.tflite"] {
        let fixed = [
            "convert",
            source,
            "-o",
            "fixed.tflite",
            "--shape",
            "3,16,16,1",
        ];
        let done = run(&folder, &fixed);
        assert!(
            done.out.contains("probabilities: float32 [3, 10]"),
            "{}{}",
            done.out,
            done.err
        );

        let open = [
            "convert",
            source,
            "-o",
            "open.tflite",
            "--shape",
            "-1,16,16,1",
        ];
        assert_eq!(run(&folder, &open).code, Some(0));
    }
}

#[test]
fn a_quantized_model_shows_its_scales_and_verifies_within_its_range() {
    let folder = TempDir::new().unwrap();
    for port in ["float32", "int8"] {
        let flags = [
            "--quantize",
            "int8",
            "--calibration",
            SAMPLES,
            "--input-type",
            port,
            "--output-type",
            "int8",
        ];
        let done = run(
            &folder,
            &[&["convert", DIGITS, "--verify", "--json"][..], &flags].concat(),
        );
        assert_eq!(done.code, Some(0), "{}", done.err);

        let output = &done.json()["signatures"][0]["outputs"][0];
        assert_eq!(
            output["quantization"],
            serde_json::json!({ "scale": 1.0 / 256.0, "zero_point": -128 })
        );
    }
}

#[test]
fn no_file_replaces_another_that_the_command_names() {
    let folder = TempDir::new().unwrap();
    let samples = fs::read(SAMPLES).unwrap();
    fs::write(folder.path().join("c.npz"), &samples).unwrap();
    let quantize = [
        "convert",
        DIGITS,
        "--target",
        "micro",
        "--quantize",
        "int8",
        "--calibration",
        "c.npz",
    ];
    for (flags, code) in [
        (&["-o", "./c.npz"][..], 2),
        (&["--html", "c.npz"], 2),
        (&["--html", "a", "-o", "a"], 2),
        (&["-o", "-"], 2),
        (&["-o", "model.cc"], 2),
        (&["--c-array", "m.cc", "-o", "missing/m.tflite"], 1),
        (&["--c-array", "missing/m.cc"], 1),
    ] {
        assert_eq!(
            run(&folder, &[&quantize[..], flags].concat()).code,
            Some(code),
            "{flags:?}"
        );
    }
    assert_eq!(
        run(
            &folder,
            &["diff", DIGITS, DIGITS, "--data", "c.npz", "--html", "c.npz"]
        )
        .code,
        Some(2)
    );
    assert!(read(&folder, "c.npz") == samples);
    assert_eq!(files(&folder), ["c.npz"]);
}

#[cfg(unix)]
#[test]
fn a_model_sent_down_a_pipe_has_no_summary_in_it() {
    let folder = TempDir::new().unwrap();
    run(&folder, &["convert", DIGITS]);
    let piped = command(&folder, &["convert", DIGITS, "-o", "/dev/stdout"])
        .output()
        .unwrap()
        .stdout;
    assert!(piped == read(&folder, "digits.tflite"));
}

#[test]
fn the_stated_runtime_is_one_that_runs_the_model() {
    let folder = TempDir::new().unwrap();
    let arguments = [
        "convert",
        DIGITS,
        "--quantize",
        "int8",
        "--calibration",
        SAMPLES,
    ];
    let summary = run(&folder, &arguments).out;
    assert!(summary.contains("calibrated on 100 samples"), "{summary}");
    assert!(summary.contains("runtime 2.14.0"), "{summary}");

    let arguments = ["inspect", "digits.tflite", "--min-runtime", "2.14"];
    let description = run(&folder, &arguments).out;
    assert!(description.contains("it runs on the target"));
}
