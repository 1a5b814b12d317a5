//! Printing. Names and messages come from the cluster, so no control character in them reaches the terminal.

use std::fmt::Write as _;
use std::io::{ErrorKind, Write};

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use k8s_openapi::jiff::Timestamp;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    /// As text, with no list cut short.
    Wide,
    Json,
    Yaml,
}

#[derive(Clone, Copy, Debug, clap::Args)]
#[group(skip)]
pub struct Output {
    /// How to print the result.
    #[arg(
        short,
        long,
        env = "OARLOCK_OUTPUT",
        value_enum,
        default_value = "text"
    )]
    output: Format,
}

/// Text for a person, built from parts that cannot break its lines.
pub struct Page {
    text: String,
    pub wide: bool,
}

impl Page {
    pub fn say(&mut self, text: impl AsRef<str>) {
        _ = writeln!(self.text, "{}", line(text.as_ref()));
    }

    /// A blank line, unless this is the top.
    pub fn gap(&mut self) {
        self.text.extend((!self.text.is_empty()).then_some('\n'));
    }

    pub fn table<const N: usize>(
        &mut self,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let mut table = Table::new();
        table
            .load_preset(NOTHING)
            .set_header(header)
            .add_rows(rows.into_iter().map(|row| row.map(|cell| line(&cell))));
        table
            .column_iter_mut()
            .for_each(|column| _ = column.set_padding((0, 3)));
        _ = writeln!(self.text, "{}", table.trim_fmt());
    }

    pub fn list(&self, items: &[String]) -> String {
        if self.wide {
            items.join(", ")
        } else {
            crate::model::list_of(items)
        }
    }
}

impl Output {
    pub fn print<T: Serialize>(
        self,
        result: &T,
        describe: impl FnOnce(&T, &mut Page),
    ) -> anyhow::Result<()> {
        let text = match self.output {
            Format::Json => serde_json::to_string_pretty(result)? + "\n",
            Format::Yaml => serde_saphyr::to_string(result)?,
            Format::Text | Format::Wide => {
                let mut page = Page {
                    text: String::new(),
                    wide: self.output == Format::Wide,
                };
                describe(result, &mut page);
                page.text
            }
        };
        write(&text.split('\n').map(escaped).collect::<Vec<_>>().join("\n"))
    }
}

fn is_unsafe(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// In the form that JSON has for them.
fn escaped(text: &str) -> String {
    text.chars().fold(String::new(), |mut safe, c| {
        _ = if is_unsafe(c) {
            write!(safe, "\\u{:04x}", u32::from(c))
        } else {
            safe.write_char(c)
        };
        safe
    })
}

pub fn line(text: &str) -> String {
    escaped(&text.replace(['\n', '\t'], " "))
}

/// A reader that has seen enough, as `head` does, is no error.
pub fn write(text: &str) -> anyhow::Result<()> {
    Ok(std::io::stdout()
        .write_all(text.as_bytes())
        .or_else(|error| {
            if error.kind() == ErrorKind::BrokenPipe {
                Ok(())
            } else {
                Err(error)
            }
        })?)
}

pub fn counted(count: impl Into<u64>, one: &str, many: &str) -> String {
    let count = count.into();
    format!("{count} {}", if count == 1 { one } else { many })
}

/// The time between the two, in kubectl's manner: `45s`, `12m`, `3h20m` or `5d2h`.
pub fn span(from: Timestamp, to: Timestamp) -> String {
    let seconds = to.duration_since(from).as_secs().max(0);
    let (minutes, hours) = (seconds / 60, seconds / 3600);
    match minutes {
        ..2 => format!("{seconds}s"),
        2..120 => format!("{minutes}m"),
        120..2880 => format!("{hours}h{}m", minutes % 60),
        _ => format!("{}d{}h", hours / 24, hours % 24),
    }
}

pub fn percent(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}
