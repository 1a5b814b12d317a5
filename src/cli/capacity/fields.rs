//! Checks the fields that are read from a kind with no Rust type. One of the wrong type would count as absent.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// Each path has dots between its fields.
pub fn check<T: DeserializeOwned>(object: &Value, paths: &[&str]) -> Result<(), String> {
    for path in paths {
        let value = path.split('.').fold(object, |at, field| &at[field]);
        serde_json::from_value::<Option<T>>(value.clone())
            .map_err(|error| format!("{path}: {error}"))?;
    }
    Ok(())
}
