//! The macros that selectors have beyond CEL's own.

use cel::common::ast::{
    CallExpr, ComprehensionExpr, Expr, IdedExpr, ListExpr, LiteralValue, operators,
};
use cel::parser::{Macro, MacroExprHelper};
use cel::{DeclarationError, Env};
use itertools::Itertools;

/// Each with its number of arguments. Without this, the error would name one of the variables.
const WITH_TWO_VARIABLES: [(&str, usize); 10] = [
    ("all", 3),
    ("exists", 3),
    ("existsOne", 3),
    ("exists_one", 3),
    ("transformList", 3),
    ("transformList", 4),
    ("transformMap", 3),
    ("transformMap", 4),
    ("transformMapEntry", 3),
    ("transformMapEntry", 4),
];

pub fn add(env: &mut Env) -> Result<(), DeclarationError> {
    for (name, arguments) in WITH_TWO_VARIABLES {
        env.add_macro(Macro::receiver(name, arguments, move |helper, _, args| {
            let at = args.first().map_or(0, |first| first.id);
            Err(helper.new_error(
                at,
                format!("Oarlock does not implement {name} with two variables"),
            ))
        }))?;
    }
    env.add_macro(fallback("or", false))?;
    env.add_macro(fallback("orValue", true))?;
    env.add_macro(bind())
}

fn bind() -> Macro {
    Macro::receiver("bind", 3, |helper, target, args| {
        let is_cel = matches!(target.as_ref().map(|own| &own.expr), Some(Expr::Ident(name)) if name == "cel");
        let name = match args.first().map(|first| &first.expr) {
            Some(Expr::Ident(name)) if is_cel => name.clone(),
            _ => return Ok(None),
        };
        Ok(args
            .drain(..)
            .collect_tuple()
            .map(|(_, value, body)| bound(helper, name, value, body)))
    })
}

/// Evaluates its argument only when the optional is empty. The crate's own function would do so in any case.
fn fallback(name: &str, unwraps: bool) -> Macro {
    const OPTIONAL: &str = "@optional";
    Macro::receiver(name, 1, move |helper, target, args| {
        let Some((optional, other)) = target.take().zip(args.pop()) else {
            return Ok(None);
        };
        let [first, second] = [(); 2].map(|()| helper.next_expr(Expr::Ident(OPTIONAL.into())));
        let mut call = |name: &str, target: Option<IdedExpr>, args| {
            helper.next_expr(Expr::Call(CallExpr {
                func_name: name.into(),
                target: target.map(Box::new),
                args,
            }))
        };
        let has_value = call("hasValue", Some(first), Vec::new());
        let value = if unwraps {
            call("value", Some(second), Vec::new())
        } else {
            second
        };
        let choice = call(operators::CONDITIONAL, None, vec![has_value, value, other]);
        Ok(Some(bound(helper, OPTIONAL.into(), optional, choice)))
    })
}

/// A loop over nothing, whose accumulator has the name and the value.
fn bound(helper: &mut MacroExprHelper, name: String, value: IdedExpr, body: IdedExpr) -> IdedExpr {
    let comprehension = ComprehensionExpr {
        iter_range: helper.next_expr(Expr::List(ListExpr::default())),
        iter_var: "#unused".into(),
        iter_var2: None,
        loop_cond: helper.next_expr(Expr::Literal(LiteralValue::Boolean(false.into()))),
        loop_step: helper.next_expr(Expr::Ident(name.clone())),
        accu_var: name,
        accu_init: value,
        result: body,
    };
    helper.next_expr(Expr::Comprehension(comprehension.into()))
}
