//! Reading sysfs, and choosing ports and GIDs from it.

use std::fs;
use std::os::unix::fs::symlink;

use tempfile::TempDir;

use crate::choice::choose_near;
use crate::ports::{place_of, ports_under};
use crate::{Choice, Options};

const V1: &str = "IB/RoCE v1";
const V2: &str = "RoCE v2";
const ROUTABLE: &[(&str, &str)] = &[("::ffff:10.0.0.1", V2)];

struct Sysfs(TempDir);

impl Sysfs {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn write(&self, file: &str, text: &str) {
        let path = self.0.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    /// Adds an active Ethernet port, given as `DEVICE:NUMBER`, and returns its folder.
    fn port(&self, name: &str, gids: &[(&str, &str)]) -> String {
        let folder = format!("class/infiniband/{}", name.replace(':', "/ports/"));
        self.write(&format!("{folder}/state"), "4: ACTIVE");
        self.write(&format!("{folder}/link_layer"), "Ethernet");
        for (index, (address, kind)) in gids.iter().enumerate() {
            self.write(&format!("{folder}/gids/{index}"), address);
            self.write(&format!("{folder}/gid_attrs/types/{index}"), kind);
        }
        folder
    }

    fn link(&self, link: &str, place: &str) {
        let (link, place) = (self.0.path().join(link), self.0.path().join("devices").join(place));
        fs::create_dir_all(&place).unwrap();
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        symlink(place, link).unwrap();
    }

    /// The choices, or the refusal.
    fn choose(&self, options: Options) -> Result<Vec<Choice>, String> {
        let gpu = options.gpu_pci.as_deref().and_then(|address| place_of(self.0.path(), address));
        choose_near(&ports_under(self.0.path()).unwrap(), &options, gpu.as_deref()).map_err(|error| error.to_string())
    }

    fn ports(&self, options: Options) -> Vec<String> {
        self.choose(options).unwrap().iter().map(|choice| format!("{}:{}", choice.device, choice.port)).collect()
    }
}

fn named(devices: &str) -> Options {
    Options { devices: Some(devices.into()), ..Options::default() }
}

fn gid_among(gids: &[(&str, &str)], gid_index: Option<u8>) -> String {
    let sysfs = Sysfs::new();
    sysfs.port("nic:1", gids);
    sysfs.choose(Options { gid_index, ..Options::default() }).map_or_else(|error| error, |all| all[0].gid.to_string())
}

#[test]
fn the_most_routable_gid_is_chosen() {
    let table = [
        ("fe80::1", V1),
        ("fe80::1", V2),
        ("::ffff:10.0.0.1", V1),
        ("::ffff:169.254.0.1", V2),
        ("2001:db8::1", V2),
        ("::", V2),
        ("::ffff:10.0.0.1", V2),
        ("::ffff:10.0.0.2", V2),
    ];
    assert_eq!(gid_among(&table, None), "GID 6 (10.0.0.1, RoCE v2)");
    assert_eq!(gid_among(&table[..6], None), "GID 4 (2001:db8::1, RoCE v2)");
    assert_eq!(gid_among(&table[..4], None), "GID 2 (10.0.0.1, RoCE v1)");
    assert_eq!(gid_among(&table[..2], None), "GID 1 (fe80::1, RoCE v2)");
}

#[test]
fn a_named_gid_wins_if_it_is_in_use() {
    let table = [("fe80::1", V2), ("::ffff:10.0.0.1", V2), ("::", V2), ("fe80::", V2)];
    assert_eq!(gid_among(&table, Some(0)), "GID 0 (fe80::1, RoCE v2)");
    for index in [2, 3, 4] {
        assert!(gid_among(&table, Some(index)).contains(&format!("nic:1 has no GID {index}")));
    }
}

#[test]
fn infiniband_uses_its_first_gid_although_it_looks_link_local() {
    let sysfs = Sysfs::new();
    let folder = sysfs.port("ib:1", &[("fe80::2:c903:0:1", V1), ("2001:db8::1", V1)]);
    sysfs.write(&format!("{folder}/link_layer"), "InfiniBand");
    let chosen = sysfs.choose(Options::default()).unwrap();
    assert_eq!(chosen[0].to_string(), "ib:1 GID 0 (fe80::2:c903:0:1, InfiniBand)");
    assert!(chosen[0].gid.is_routable());
}

#[test]
fn by_default_every_active_port_with_a_routable_address_is_used() {
    let sysfs = Sysfs::new();
    for name in ["mlx5_10:1", "mlx5_2:2", "mlx5_2:1"] {
        sysfs.port(name, ROUTABLE);
    }
    sysfs.port("mlx5_3:1", &[("fe80::1", V2)]);
    sysfs.write(&format!("{}/state", sysfs.port("mlx5_4:1", ROUTABLE)), "1: DOWN");
    assert_eq!(sysfs.ports(Options::default()), ["mlx5_2:1", "mlx5_2:2", "mlx5_10:1"]);

    assert_eq!(sysfs.ports(named(" mlx5_3, mlx5_2:2,mlx5_2,")), ["mlx5_3:1", "mlx5_2:2", "mlx5_2:1"]);
    assert_eq!(sysfs.choose(named("mlx5_2,mlx5_4")).unwrap_err(), "no RDMA port is usable: mlx5_4:1 is DOWN");
    let unknown = sysfs.choose(named("mlx5")).unwrap_err();
    assert!(unknown.contains("no RDMA device mlx5;") && unknown.contains("mlx5_10:1"), "{unknown}");
}

#[test]
fn the_ports_behind_the_fewest_bridges_from_the_gpu_are_used() {
    let sysfs = Sysfs::new();
    for (device, place) in [("a", "pci0000:00/r0/s0/a"), ("b", "pci0000:00/r0/s1/b"), ("c", "pci0000:80/r0/s0/c")] {
        sysfs.port(&format!("{device}:1"), ROUTABLE);
        sysfs.link(&format!("class/infiniband/{device}/device"), place);
    }
    sysfs.link("bus/pci/devices/0000:3b:00.0", "pci0000:00/r0/s1/gpu");
    sysfs.link("bus/pci/devices/0000:3c:00.0", "pci0000:00/r1/gpu");
    sysfs.link("bus/pci/devices/0000:3d:00.0", "pci0000:40/r0/s0/gpu");
    let near = |gpu: &str| sysfs.ports(Options { gpu_pci: Some(gpu.into()), ..Options::default() });
    assert_eq!(near("00000000:3B:00.0"), ["b:1"]);
    assert_eq!(near("0000:3c:00.0"), ["a:1", "b:1"]);
    assert_eq!(near("0000:3d:00.0"), ["a:1", "b:1", "c:1"]);
    assert_eq!(near("unknown"), ["a:1", "b:1", "c:1"]);

    let gpu_pci = Some("0000:3b:00.0".to_owned());
    assert_eq!(sysfs.ports(Options { gpu_pci: gpu_pci.clone(), ..named("c,a") }), ["a:1"]);
    let every = |gpu_pci| {
        let choices = sysfs.choose(Options { gpu_pci, every_port: true, ..Options::default() }).unwrap();
        Vec::from_iter(choices.iter().map(|choice| (choice.rail, choice.is_beside_gpu)))
    };
    assert_eq!(every(gpu_pci), [(0, true), (1, true), (2, false)]);
    // It has only the host bridge in common with the first two.
    assert_eq!(every(Some("0000:3c:00.0".into())), [(0, false), (1, false), (2, false)]);
}

#[test]
fn a_host_without_devices_and_an_empty_queue_are_refused() {
    let refusal = |options| Sysfs::new().choose(options).unwrap_err();
    assert_eq!(refusal(Options::default()), "this host has no RDMA device");
    assert!(refusal(Options { queue_depth: 0, ..Options::default() }).contains("1 to 4096 deep, not 0"));
}
