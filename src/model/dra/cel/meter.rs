//! Bounds the memory that one evaluation takes. The evaluator copies values that Kubernetes' shares, so the API server's
//! estimate of a selector's cost says nothing of that.

use std::cell::Cell;

use cel::common::ast::{CallExpr, EntryExpr, Expr, IdedExpr, LiteralValue};
use cel::common::types::{CelBytes, CelInt, CelList, CelOptional, CelString, DYN_TYPE};
use cel::common::value::{CowVal, Val};
use cel::{DeclarationError, Env, ExecutionError};

/// No selector can name these functions. Each returns its argument, or fails.
const CHARGE: &str = "@charge";
const SMALL: &str = "@small";

/// In values and bytes, for all that an expression's loops read and make.
const BUDGET: usize = 500_000;
/// For an argument of a function whose result can be as large as the product of its arguments.
const MOST_SMALL: usize = 512;

thread_local! {
    static LEFT: Cell<usize> = const { Cell::new(0) };
}

pub fn refill() {
    LEFT.set(BUDGET);
}

pub fn add_functions(env: &mut Env) -> Result<(), DeclarationError> {
    env.add_overload(CHARGE, CHARGE, vec![DYN_TYPE], |mut args| {
        let value = args.pop().ok_or(ExecutionError::MissingArgumentOrTarget)?;
        let left = take(value.as_ref(), LEFT.take());
        LEFT.set(left.unwrap_or(0));
        passed(value, left)
    })?;
    env.add_overload(SMALL, SMALL, vec![DYN_TYPE], |mut args| {
        let value = args.pop().ok_or(ExecutionError::MissingArgumentOrTarget)?;
        let count = value
            .downcast_ref::<CelInt>()
            .and_then(|own| usize::try_from(*own.inner()).ok());
        let left = take(
            value.as_ref(),
            MOST_SMALL.saturating_sub(count.unwrap_or(0)),
        );
        passed(value, left)
    })
}

fn passed<'b, 'v>(
    value: CowVal<'b, 'v>,
    left: Option<usize>,
) -> Result<CowVal<'b, 'v>, ExecutionError> {
    left.map(|_| value)
        .ok_or_else(|| ExecutionError::function_error("the selector", "its values are too large"))
}

/// What is left after the value's size. `None` when it is larger than that.
fn take(value: &dyn Val, left: usize) -> Option<usize> {
    let text = value
        .downcast_ref::<CelString>()
        .map(|own| own.inner().len());
    let bytes = value
        .downcast_ref::<CelBytes>()
        .map(|own| own.inner().len());
    let mut left = left.checked_sub(1 + text.or(bytes).unwrap_or(0))?;
    if let Some(inner) = value
        .downcast_ref::<CelOptional>()
        .and_then(CelOptional::option)
    {
        return take(inner, left);
    }
    if let Some(container) = value.as_iterable() {
        let map = value
            .as_indexer()
            .filter(|_| value.downcast_ref::<CelList>().is_none());
        let mut items = container.iter();
        while let Some(item) = items.next() {
            left = take(item, left)?;
            if let Some(Ok(entry)) = map.map(|map| map.get(item)) {
                left = take(entry.as_ref(), left)?;
            }
        }
    }
    Some(left)
}

fn wrap(function: &str, expression: &mut IdedExpr) {
    let args = vec![std::mem::take(expression)];
    expression.expr = Expr::Call(CallExpr {
        func_name: function.into(),
        target: None,
        args,
    });
}

/// Adds the checks to an expression. `variables` are those of the loops around it. Outside loops, each part is
/// evaluated only once.
pub fn instrument(expression: &mut IdedExpr, variables: &[String]) {
    let is_charged = match &mut expression.expr {
        // A name that starts with @ is a macro's own.
        Expr::Ident(name) => {
            name == "device" || (variables.contains(name) && !name.starts_with('@'))
        }
        Expr::Literal(literal) => {
            matches!(literal, LiteralValue::String(_) | LiteralValue::Bytes(_))
        }
        Expr::Call(call) => {
            let multiplies = ["replace", "join", "range"].contains(&&*call.func_name);
            for part in call.target.as_deref_mut().into_iter().chain(&mut call.args) {
                instrument(part, variables);
                // The target of `lists.range` is no value, but a part of its name.
                if multiplies && !matches!(&part.expr, Expr::Ident(name) if name == "lists") {
                    wrap(SMALL, part);
                }
            }
            call.func_name.starts_with(char::is_alphabetic)
        }
        Expr::Comprehension(own) => {
            instrument(&mut own.iter_range, variables);
            instrument(&mut own.accu_init, variables);
            let inner = [variables, &[own.iter_var.clone(), own.accu_var.clone()]].concat();
            instrument(&mut own.loop_step, &inner);
            instrument(&mut own.result, &inner);
            false
        }
        Expr::Select(select) => {
            instrument(&mut select.operand, variables);
            false
        }
        Expr::List(list) => {
            list.elements
                .iter_mut()
                .for_each(|own| instrument(own, variables));
            false
        }
        Expr::Map(map) => {
            for entry in &mut map.entries {
                if let EntryExpr::MapEntry(own) = &mut entry.expr {
                    instrument(&mut own.key, variables);
                    instrument(&mut own.value, variables);
                }
            }
            false
        }
        Expr::Struct(_) | Expr::Unspecified => false,
    };
    if is_charged && !variables.is_empty() {
        wrap(CHARGE, expression);
    }
}
