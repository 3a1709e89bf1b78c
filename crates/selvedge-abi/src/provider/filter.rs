//! Lists of names such as `FI_PROVIDER`, and the `prov_name` of hints.

use selvedge_process::settings::{self, List};

/// A [`List`] whose names select by layer.
#[derive(Debug, Default)]
pub struct Filter(List);

impl Filter {
    pub fn new(list: &str) -> Self {
        Self(List::new(list))
    }

    pub fn from_variable(variable: &str) -> Self {
        Self::new(&settings::text(variable).unwrap_or_default())
    }

    pub fn admits(&self, name: &str) -> bool {
        self.0.admits_by(|asked| selects(asked, name))
    }

    /// The names that the list asks for.
    pub fn wanted(&self) -> &[String] {
        self.0.wanted()
    }
}

/// Whether `asked` selects the provider `name`. Either may be layers such as `tcp;ofi_rxm`: a name
/// is selected by any of its layers, and `^layer` rules one out.
pub fn selects(asked: &str, name: &str) -> bool {
    let has = |layer: &str| name.split(';').any(|own| own.eq_ignore_ascii_case(layer));
    let mut layers = asked.split(';').filter(|layer| !layer.is_empty());
    layers.all(|layer| layer.strip_prefix('^').map_or(has(layer), |layer| !has(layer)))
}

/// The known name that `name` is most likely a slip for.
pub fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let distances = known.map(|known| (strsim::damerau_levenshtein(name, known), known));
    let (distance, known) = distances.min_by_key(|(distance, _)| *distance)?;
    (distance <= name.len().div_ceil(4)).then_some(known)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_select_by_layer() {
        let admitted = |list| {
            let names = ["shm", "tcp", "tcp;ofi_rxm", "verbs;ofi_rxm"];
            names.into_iter().filter(|name| Filter::new(list).admits(name)).collect::<Vec<_>>()
        };
        assert_eq!(admitted("").len(), 4);
        assert_eq!(admitted("TCP"), ["tcp", "tcp;ofi_rxm"]);
        assert_eq!(admitted("shm, tcp;ofi_rxm"), ["shm", "tcp;ofi_rxm"]);
        assert_eq!(admitted("tcp;^ofi_rxm"), ["tcp"]);
        assert_eq!(admitted("^shm,ofi_rxm"), ["tcp"]);
    }

    #[test]
    fn only_close_names_are_suggested() {
        let suggest = |name| nearest(name, ["selvedge", "shm", "tcp"].into_iter());
        assert_eq!(
            [suggest("tpc"), suggest("selvage"), suggest("efa")],
            [Some("tcp"), Some("selvedge"), None]
        );
    }
}
