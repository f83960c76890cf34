//! What tf2lite has to say about a model, as values that a program can tell apart.

use crate::error::printable;
use std::fmt;

macro_rules! codes {
    ($($(#[$about:meta])* $variant:ident $name:literal,)*) => {
        /// What a [`Diagnostic`] is about. A code keeps its meaning and its name from release to release.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DiagnosticCode {
            $($(#[$about])* $variant,)*
        }

        impl DiagnosticCode {
            /// The code as text, such as `stays_float`.
            pub fn name(self) -> &'static str {
                match self { $(DiagnosticCode::$variant => $name,)* }
            }
        }
    };
}

codes! {
    /// A file could not be read or written.
    Io "io",
    /// The source is not a model, or is damaged or inconsistent.
    InvalidModel "invalid_model",
    /// An option does not fit the model, or one that it needs is missing.
    InvalidOptions "invalid_options",
    /// TFLite cannot express the model with the options given.
    Unsupported "unsupported",
    /// The caller has stopped the conversion.
    Cancelled "cancelled",
    /// A fault in tf2lite itself.
    Internal "internal",
    /// The job needs more memory or steps than its budget allows.
    OverBudget "over_budget",

    /// A signature that no app can use is left out.
    SignatureLeftOut "signature_left_out",
    /// An input has other sizes than the model declares.
    SizesChanged "sizes_changed",
    /// An op is not a builtin, so the app needs a kernel or the Flex delegate for it.
    ForeignOp "foreign_op",
    /// An annotated function is converted through its body.
    CompositeNotFused "composite_not_fused",
    /// Wide numbers are computed or passed in fewer bits.
    Narrowing "narrowing",
    /// A `.tflite` file holds something that is not kept as it is.
    NotKept "not_kept",
    /// The optimizer has stopped at the limit of rewrites.
    RewriteLimit "rewrite_limit",

    /// An option changes nothing for this model.
    NoEffect "no_effect",
    /// Integer quantization has no samples, or none that show an input's range.
    NeedsSamples "needs_samples",
    /// Tensors have a range that nothing has measured.
    GuessedRange "guessed_range",
    /// Ops stay in float, or in more bits than the mode asks for, for lack of a kernel.
    NoQuantizedKernel "no_quantized_kernel",
    /// Ops stay in float, or get more bits, to restore accuracy.
    KeptFloat "kept_float",
    /// The quantized model is less accurate than it must be.
    AccuracyTooLow "accuracy_too_low",
    /// No file of the model fits the size that it must have.
    TooLarge "too_large",

    /// The target or the oldest runtime cannot run the model.
    CannotRunThere "cannot_run_there",
    /// The model runs, but on slower kernels than it might.
    SlowKernel "slow_kernel",
    /// MediaPipe Tasks will not load the model.
    MediaPipeLimit "mediapipe_limit",
    /// A file's task metadata cannot be read.
    DamagedMetadata "damaged_metadata",
    /// Writing would replace a file that is read, or one that the user has not named.
    WouldReplaceFile "would_replace_file",
    /// The converted model does not compute what its source does.
    FailsVerification "fails_verification",
}

/// A warning, or the content of an [`Error`](crate::Error). It displays as its message, then its remedy.
///
/// The texts are for people, and name options as the command does. Their wording may change.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Diagnostic {
    /// What kind of thing has happened.
    pub code: DiagnosticCode,
    /// The name of the node, op, tensor, signature or file that it is about, if there is a single one.
    pub subject: Option<String>,
    /// What has happened.
    pub message: String,
    /// What to do about it, where the message does not say.
    pub remedy: Option<String>,
}

impl Diagnostic {
    pub(crate) fn new(code: DiagnosticCode, message: impl AsRef<str>) -> Diagnostic {
        Diagnostic {
            code,
            subject: None,
            message: message.as_ref().into(),
            remedy: None,
        }
    }

    pub(crate) fn about(self, subject: impl fmt::Display) -> Diagnostic {
        Diagnostic {
            subject: Some(subject.to_string()),
            ..self
        }
    }

    pub(crate) fn remedy(self, remedy: impl Into<String>) -> Diagnostic {
        Diagnostic {
            remedy: Some(remedy.into()),
            ..self
        }
    }

    /// Safe to show on a terminal, whatever text of a model it quotes.
    pub(crate) fn printable(&self) -> Diagnostic {
        Diagnostic {
            code: self.code,
            subject: self.subject.as_deref().map(printable),
            message: printable(&self.message),
            remedy: self.remedy.as_deref().map(printable),
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)?;
        match &self.remedy {
            Some(remedy) => write!(f, "; {remedy}"),
            None => Ok(()),
        }
    }
}

/// In JSON, a diagnostic is its text.
impl serde::Serialize for Diagnostic {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// `diagnostic!(Code, "a message with {arguments}")`
macro_rules! diagnostic {
    ($code:ident, $($message:tt)*) => {
        $crate::diagnostic::Diagnostic::new($crate::diagnostic::DiagnosticCode::$code, format!($($message)*))
    };
}
pub(crate) use diagnostic;
