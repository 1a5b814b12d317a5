//! Device selectors in CEL, with the parts of Kubernetes' libraries that they use.

mod functions;
mod macros;
mod meter;
#[cfg(test)]
mod tests;
mod values;

use std::sync::{Arc, LazyLock};

use cel::common::ast::IdedExpr;
use cel::common::types::CelBool;
use cel::{Context, Env, ExecutionError, Value};

use super::device::Traits;

/// The API server's limit. It also bounds how deep an expression can be.
const LONGEST: usize = 10 * 1024;

static ENVIRONMENT: LazyLock<Result<Arc<Env>, String>> = LazyLock::new(|| {
    functions::environment()
        .map(Arc::new)
        .map_err(|error| error.to_string())
});

pub struct Expressions {
    environment: Arc<Env>,
    programs: Vec<IdedExpr>,
}

impl Expressions {
    pub fn compile<'a>(texts: impl IntoIterator<Item = &'a String>) -> Result<Self, String> {
        let (environment, mut programs) = (ENVIRONMENT.clone()?, Vec::new());
        for text in texts {
            if text.len() > LONGEST {
                return Err(format!("is longer than {LONGEST} bytes"));
            }
            let mut program = environment.parser().parse(text).map_err(|errors| {
                let first = errors.errors.first().map(|error| error.msg.as_str());
                format!("cannot be read: {}", first.unwrap_or_default())
            })?;
            meter::instrument(&mut program, &[]);
            programs.push(program);
        }
        Ok(Self {
            environment,
            programs,
        })
    }

    /// What each expression says of the device. One is evaluated only when its result is asked for.
    pub fn evaluate(
        &self,
        driver: &str,
        traits: &Traits,
    ) -> impl Iterator<Item = Result<bool, String>> {
        let mut context = Context::with_env(Arc::clone(&self.environment));
        context.add_variable_as_val("device", values::device(driver, traits));
        self.programs.iter().map(move |program| {
            meter::refill();
            let value = Value::resolve_val(program, &context).map_err(describe)?;
            match value.downcast_ref::<CelBool>() {
                Some(result) => Ok(*result.inner()),
                None => Err(format!(
                    "its result is a {}, not a bool",
                    value.get_type().name()
                )),
            }
        })
    }
}

fn describe(error: ExecutionError) -> String {
    match error {
        // The API server has checked the names, so this is one of Kubernetes' own.
        ExecutionError::UndeclaredReference(name) => format!("Oarlock does not implement {name}"),
        ExecutionError::NoSuchKey(name) => format!("it has no {name}"),
        other => other.to_string(),
    }
}
