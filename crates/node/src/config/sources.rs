//! The list of the meters that `EnergySource` can name. `meter` has their code.

/// A kind of meter that can give a node's total.
pub struct Source {
    pub id: SourceId,
    pub name: &'static str,
    pub link: Link,
    /// Whether it is a counter that moves every millisecond.
    pub is_exact: bool,
}

/// How a meter is reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Link {
    /// Through the kernel's IPMI driver. All of these meters share one BMC.
    Ipmi,
    Kernel,
    /// Read only every few seconds, never for a step's edge, and never by a step itself.
    Network,
}

macro_rules! sources {
    ($($id:ident: $name:literal, $link:ident, is_exact: $is_exact:literal;)*) => {
        /// `meter` matches on this, so the compiler reports a source that has no code.
        #[derive(Clone, Copy)]
        pub enum SourceId { $($id),* }

        /// The node's meters, in the order in which `EnergySource=auto` tries them. It skips the fake one.
        pub const SOURCES: &[Source] =
            &[$(Source { id: SourceId::$id, name: $name, link: Link::$link, is_exact: $is_exact }),*];

        /// What `EnergySource` may be, in words.
        pub(super) const ALLOWED: &str = concat!("auto, or a comma list of:", $(" ", $name),*);
    };
}

sources! {
    Xcc: "xcc", Ipmi, is_exact: false;
    Aem: "aem", Ipmi, is_exact: false;
    Cray: "cray", Kernel, is_exact: false;
    Dcmi: "dcmi", Ipmi, is_exact: false;
    NodeManager: "nm", Ipmi, is_exact: false;
    Dell: "dell", Ipmi, is_exact: false;
    Sdr: "sdr", Ipmi, is_exact: false;
    Redfish: "redfish", Network, is_exact: false;
    PowerNv: "powernv", Kernel, is_exact: false;
    Hwmon: "hwmon", Kernel, is_exact: false;
    Mi300a: "mi300a", Kernel, is_exact: false;
    Rapl: "rapl", Kernel, is_exact: true;
    Hsmp: "hsmp", Kernel, is_exact: false;
    Ampere: "ampere", Kernel, is_exact: false;
    Fake: "fake", Kernel, is_exact: false;
}

pub const FAKE: &str = "fake";

impl Source {
    pub fn is_on_bmc(&self) -> bool {
        self.link != Link::Kernel
    }
}
