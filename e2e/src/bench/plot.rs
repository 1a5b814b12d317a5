//! The plot in the docs.

use std::fmt::Write;

use anyhow::Result;

/// Names the file to write. Without it there is no plot.
const PATH: &str = "OARLOCK_E2E_PLOT";

/// A panel of bars for each measure.
pub fn write(names: &[&str], panels: &[(&str, &[f64])]) -> Result<()> {
    let Some(path) = std::env::var_os(PATH) else {
        return Ok(());
    };
    let (width, height) = (240 + 270 * panels.len(), 40 + 30 * names.len());
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width}' height='{height}' font-family='sans-serif' font-size='13'>\n"
    );
    svg += "<rect width='100%' height='100%' fill='white'/>\n";
    for (row, name) in names.iter().enumerate() {
        writeln!(
            svg,
            "<text x='230' y='{}' text-anchor='end'>{name}</text>",
            50 + 30 * row
        )?;
    }
    for (panel, (title, values)) in panels.iter().enumerate() {
        let (x, most) = (
            240 + 270 * panel,
            values.iter().copied().fold(1.0, f64::max),
        );
        writeln!(
            svg,
            "<g transform='translate({x})'><text y='22' font-weight='bold'>{title}</text>"
        )?;
        for (row, (name, value)) in names.iter().zip(*values).enumerate() {
            let (y, length, colour) = (
                35 + 30 * row,
                210.0 * value / most,
                if name.starts_with("Oarlock") {
                    "#1f6feb"
                } else {
                    "#9aa4af"
                },
            );
            write!(
                svg,
                "<rect y='{y}' width='{length:.0}' height='21' fill='{colour}'/>"
            )?;
            writeln!(
                svg,
                "<text x='{:.0}' y='{}'>{value:.0}</text>",
                length + 5.0,
                y + 15
            )?;
        }
        svg += "</g>\n";
    }
    Ok(std::fs::write(path, svg + "</svg>\n")?)
}
