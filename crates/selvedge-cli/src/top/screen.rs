//! The live table, on the terminal's alternate screen.

use std::io::{Write, stdout};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use selvedge_process::locked;

use super::table::Tables;
use crate::look::report::Host;

const KEYS: &str = "q leaves, p shows only peers, arrows scroll";
const TICK: Duration = Duration::from_millis(100);

/// The latest report of each host. Many come in a burst, and make one new table.
#[derive(Default)]
struct News {
    hosts: Vec<Host>,
    is_fresh: bool,
    failure: Option<anyhow::Error>,
}

impl News {
    fn take_tables(&mut self) -> Result<Option<Tables>> {
        self.failure.take().map_or(Ok(()), Err)?;
        Ok(std::mem::take(&mut self.is_fresh).then(|| Tables::of(&self.hosts)))
    }
}

/// The terminal, until this is dropped.
struct Screen {
    tables: Tables,
    only_peers: bool,
    /// The lines and columns that have been scrolled past.
    top: usize,
    left: usize,
}

impl Screen {
    fn enter() -> Result<Self> {
        terminal::enable_raw_mode().context("cannot use the terminal; add --once")?;
        let screen = Self { tables: Tables::default(), only_peers: false, top: 0, left: 0 };
        execute!(
            stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide
        )?;
        Ok(screen)
    }

    fn draw(&mut self) -> Result<()> {
        let (width, height) = terminal::size()?;
        let (lines, room) = (self.tables.lines(self.only_peers), height.saturating_sub(1));
        let widest = lines.iter().map(|line| line.text.chars().count()).max().unwrap_or(0);
        self.top = self.top.min(lines.len().saturating_sub(room.into()));
        self.left = self.left.min(widest.saturating_sub(width.into()));
        let mut frame = Vec::new();
        for row in 0..room {
            queue!(frame, cursor::MoveTo(0, row), Clear(ClearType::UntilNewLine))?;
            let Some(line) = lines.get(self.top + usize::from(row)) else { continue };
            let look = if line.is_heading { Attribute::Reverse } else { Attribute::Reset };
            let text = String::from_iter(line.text.chars().skip(self.left).take(width.into()));
            queue!(frame, SetAttribute(look), Print(text), SetAttribute(Attribute::Reset))?;
        }
        let keys = &KEYS[..KEYS.len().min(width.into())];
        queue!(frame, cursor::MoveTo(0, room), Clear(ClearType::UntilNewLine), Print(keys))?;
        stdout().write_all(&frame)?;
        Ok(stdout().flush()?)
    }

    /// Returns false if the user wants to leave.
    fn heed(&mut self, event: Event) -> bool {
        let Event::Key(key) = event else { return true };
        let page = terminal::size().map_or(1, |(_, height)| usize::from(height.saturating_sub(2)));
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return false,
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return false,
            KeyCode::Char('p') => (self.only_peers, self.top) = (!self.only_peers, 0),
            KeyCode::Down => self.top += 1,
            KeyCode::Up => self.top = self.top.saturating_sub(1),
            KeyCode::PageDown => self.top += page,
            KeyCode::PageUp => self.top = self.top.saturating_sub(page),
            KeyCode::Right => self.left += 16,
            KeyCode::Left => self.left = self.left.saturating_sub(16),
            _ => {}
        }
        true
    }

    fn run(mut self, news: &Mutex<News>, signal: &AtomicUsize) -> Result<()> {
        let mut has_changed = true;
        while signal.load(Ordering::Relaxed) == 0 {
            if let Some(tables) = locked(news).take_tables()? {
                (self.tables, has_changed) = (tables, true);
            }
            if std::mem::take(&mut has_changed) {
                self.draw()?;
            }
            has_changed = event::poll(TICK)?;
            if has_changed && !self.heed(event::read()?) {
                break;
            }
        }
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(
            stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}

/// Shows the reports that `watch` passes on from a thread of its own, until the user leaves.
pub fn show(
    watch: impl FnOnce(&mut dyn FnMut(Host) -> Result<()>) -> Result<()> + Send + 'static,
) -> Result<()> {
    let signal = Arc::new(AtomicUsize::new(0));
    for number in [libc::SIGTERM, libc::SIGINT] {
        signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
    }
    let news = Arc::new(Mutex::new(News::default()));
    let shared = news.clone();
    std::thread::spawn(move || {
        let watched = watch(&mut |host| {
            let News { hosts, is_fresh, .. } = &mut *locked(&shared);
            hosts.retain(|known| !known.is_same_as(&host));
            hosts.insert(hosts.partition_point(|known| known.host < host.host), host);
            *is_fresh = true;
            Ok(())
        });
        locked(&shared).failure = watched.err();
    });
    Screen::enter()?.run(&news, &signal)?;
    if let number @ 1.. = signal.load(Ordering::Relaxed) {
        signal_hook::low_level::emulate_default_handler(number as i32)?;
    }
    Ok(())
}
