//! The keys of `top`, and its drawing. Only the rows that are in sight are laid out.

use ratatui::Frame;
use ratatui::crossterm::event::{Event, KeyCode, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{self, Paragraph, Tabs, Wrap};

use super::tables::{Row, Table, Tables};
use crate::cli::output::line;
use crate::cli::status::nodes::LEGEND;

const TABS: usize = 3;
const KEYS: &str = "q quit   Tab next view   arrows, PgUp, PgDn, Home, End move   / filter";

#[derive(PartialEq, Eq)]
pub enum Flow {
    Continue,
    Quit,
}

#[derive(Default)]
pub struct Screen {
    /// Absent until the cluster has been read.
    tables: Option<Tables>,
    tab: usize,
    /// Among the rows that pass the filter.
    selected: usize,
    first_in_sight: usize,
    page: usize,
    filter: String,
    is_typing: bool,
}

fn passing<'a>(table: &'a Table, filter: &str) -> Vec<&'a Row> {
    let filter = filter.to_lowercase();
    let passes = |row: &&Row| {
        filter.is_empty()
            || row
                .cells
                .iter()
                .any(|cell| cell.to_lowercase().contains(&filter))
    };
    table.rows.iter().filter(passes).collect()
}

impl Screen {
    /// The selection stays on its row, wherever that has moved to.
    pub fn show(&mut self, tables: Tables) {
        let old = self
            .tables
            .as_ref()
            .map(|own| passing(&own.all[self.tab], &self.filter));
        let name = old
            .and_then(|rows| rows.get(self.selected)?.cells.first())
            .filter(|own| self.selected > 0 && !own.is_empty());
        let rows = passing(&tables.all[self.tab], &self.filter);
        let moved_to =
            name.and_then(|name| rows.iter().position(|row| row.cells.first() == Some(name)));
        self.selected = moved_to.unwrap_or(self.selected);
        self.tables = Some(tables);
    }

    pub fn handle(&mut self, event: &Event) -> Flow {
        let Some(key) = event.as_key_press_event() else {
            return Flow::Continue;
        };
        let view = (self.tab, self.filter.clone());
        match key.code {
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => {
                return Flow::Quit;
            }
            KeyCode::Char(letter) if self.is_typing => self.filter.push(letter),
            KeyCode::Backspace if self.is_typing => _ = self.filter.pop(),
            KeyCode::Enter => self.is_typing = false,
            KeyCode::Esc => (self.is_typing, self.filter) = (false, String::new()),
            KeyCode::Char('q') => return Flow::Quit,
            KeyCode::Char('/') => self.is_typing = true,
            KeyCode::Tab | KeyCode::Right => self.tab = (self.tab + 1) % TABS,
            KeyCode::BackTab | KeyCode::Left => self.tab = (self.tab + TABS - 1) % TABS,
            KeyCode::Down | KeyCode::Char('j') => self.selected = self.selected.saturating_add(1),
            KeyCode::Up | KeyCode::Char('k') => self.selected = self.selected.saturating_sub(1),
            KeyCode::PageDown => self.selected = self.selected.saturating_add(self.page),
            KeyCode::PageUp => self.selected = self.selected.saturating_sub(self.page),
            KeyCode::Home => self.selected = 0,
            KeyCode::End => self.selected = usize::MAX,
            _ => {}
        }
        if view != (self.tab, self.filter.clone()) {
            self.selected = 0;
        }
        Flow::Continue
    }

    pub fn draw(&mut self, frame: &mut Frame, warning: Option<&str>) {
        let (one, detail_lines) = (
            Constraint::Length(1),
            if frame.area().height < 16 { 1 } else { 4 },
        );
        let parts = [
            one,
            one,
            one,
            Constraint::Fill(1),
            Constraint::Length(detail_lines),
            one,
        ];
        let [summary, notice, tabs, body, detail, keys] =
            Layout::vertical(parts).areas(frame.area());
        frame.render_widget(
            Line::from(line(warning.unwrap_or_default())).red().bold(),
            notice,
        );
        let prompt = match (self.is_typing, self.filter.as_str()) {
            (false, "") => KEYS.into(),
            (true, filter) => format!("filter: {}_   Enter keeps it, Esc clears it", line(filter)),
            (false, filter) => format!("filter: {}   Esc clears it", line(filter)),
        };
        frame.render_widget(Line::from(prompt).dim(), keys);
        let Some(tables) = &self.tables else {
            return frame.render_widget(Line::from("Reading the cluster..."), summary);
        };
        frame.render_widget(Line::from(&*tables.summary).bold(), summary);
        frame.render_widget(
            Tabs::new(tables.all.iter().map(|own| own.title)).select(self.tab),
            tabs,
        );

        let table = &tables.all[self.tab];
        let rows = passing(table, &self.filter);
        self.page = usize::from(body.height).saturating_sub(1).max(1);
        self.selected = self.selected.min(rows.len().saturating_sub(1));
        let highest = self.selected.min(rows.len().saturating_sub(self.page));
        self.first_in_sight = self
            .first_in_sight
            .min(highest)
            .max((self.selected + 1).saturating_sub(self.page));
        let Some(selected) = rows.get(self.selected) else {
            let why = if table.rows.is_empty() {
                table.when_empty
            } else {
                "No row passes the filter."
            };
            return frame.render_widget(Line::from(why), body);
        };
        let in_sight = &rows[self.first_in_sight..rows.len().min(self.first_in_sight + self.page)];
        draw_rows(
            frame,
            body,
            table,
            in_sight,
            self.selected - self.first_in_sight,
        );
        // The last cell is often too long for its column.
        let (first, last) = (
            selected.cells.first(),
            selected.cells.last().filter(|_| self.tab != 1),
        );
        let mut lines = vec![
            Line::from(format!(
                "{} of {}{}",
                self.selected + 1,
                rows.len(),
                if self.tab == 0 {
                    format!("   {LEGEND}")
                } else {
                    String::new()
                }
            ))
            .dim(),
        ];
        lines.extend(
            first
                .zip(last)
                .filter(|(_, text)| !text.is_empty())
                .map(|(name, text)| Line::from(format!("{name}: {text}"))),
        );
        frame.render_widget(Paragraph::new(lines).wrap(Wrap { trim: true }), detail);
    }
}

fn draw_rows(frame: &mut Frame, area: Rect, table: &Table, rows: &[&Row], selected: usize) {
    let width = |(at, title): (usize, &&str)| {
        let widest = rows
            .iter()
            .map(|row| Line::from(&*row.cells[at]).width())
            .fold(title.len(), usize::max);
        if at + 1 == table.columns.len() {
            Constraint::Fill(1)
        } else {
            Constraint::Length(widest.try_into().unwrap_or(u16::MAX))
        }
    };
    let drawn = rows.iter().enumerate().map(|(at, row)| {
        let style = if row.has_problem {
            Style::new().red()
        } else {
            Style::new()
        };
        let cells = widgets::Row::new(row.cells.iter().map(String::as_str));
        // Reversed colours would turn the bars' meaning round.
        cells.style(if at == selected {
            style.bold().underlined()
        } else {
            style
        })
    });
    let header = widgets::Row::new(table.columns.iter().copied()).bold();
    let widths = table.columns.iter().enumerate().map(width);
    frame.render_widget(
        widgets::Table::new(drawn, widths)
            .header(header)
            .column_spacing(2),
        area,
    );
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;
    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    #[test]
    fn a_terminal_of_any_size_shows_what_fits() {
        let table = |rows: usize| Table {
            title: "Nodes",
            columns: &["NAME", "NOTES"],
            rows: (0..rows)
                .map(|at| Row {
                    cells: vec![format!("n{at}"), "宽".repeat(9)],
                    has_problem: false,
                })
                .collect(),
            when_empty: "None.",
        };
        for (rows, width, height) in iproduct!([None, Some(0), Some(50)], [0, 1, 3, 80], 0..20) {
            let (mut screen, mut terminal) = (
                Screen::default(),
                Terminal::new(TestBackend::new(width, height)).unwrap(),
            );
            if let Some(rows) = rows {
                screen.show(Tables {
                    summary: "all".into(),
                    all: [rows; 3].map(table),
                });
            }
            screen.handle(&Event::Key(KeyCode::End.into()));
            terminal
                .draw(|frame| screen.draw(frame, Some("warning")))
                .unwrap();
            if (rows, width) == (Some(50), 80) && height >= 8 {
                let shown = terminal.backend().to_string();
                assert!(
                    shown.contains("50 of 50") && shown.contains("n49"),
                    "{shown}"
                );
            }
        }
    }
}
