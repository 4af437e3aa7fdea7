package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/verbs"
	"github.com/verbline/verbline/rdma"
)

// A simulation is an exam of a simulated device, with a /sys and a /dev to match.
// It covers what a guest cannot have; cmd/verbline's tests cause the rest for real.
type simulation struct {
	exam
	fabric  *simdev.Fabric
	sim     *simdev.Host
	device  string
	files   fstest.MapFS
	refused map[string]error // by device file
}

func simulate(t *testing.T, profiles ...simdev.Profile) *simulation {
	fabric := simdev.NewFabric()
	s := &simulation{fabric: fabric, sim: fabric.NewHost(profiles...), files: fstest.MapFS{}, refused: map[string]error{}}
	s.device = s.sim.DeviceNames()[0]
	s.machine = machine{
		os: "linux", root: s.files, host: rdma.NewHost(s.sim),
		load: func() (verbs.Driver, error) { return s.sim, nil },
		access: func(file string) error {
			if err := s.refused[path.Base(file)]; err != nil {
				return &fs.PathError{Op: "open", Path: file, Err: err}
			}
			return nil
		},
	}
	s.transport = func(cfg conn.Config) (*conn.Transport, error) { return rig.NewTransportOn(s.host, cfg) }
	for i, device := range s.sim.DeviceNames() {
		s.write(fmt.Sprintf("%s/uverbs%d/ibdev", sysVerbs, i), device)
		s.write(path.Join(sysDevices, device, "ports/1/gid_attrs/ndevs/0"), "ens1")
	}
	s.write(sysCM+"/dev", "10:122")
	s.write("sys/class/net/ens1/mtu", "9000")
	t.Cleanup(func() {
		s.host.Trim()
		assert.Zero(t, s.sim.Live())
		assert.Empty(t, fabric.Violations())
	})
	return s
}

func (s *simulation) write(file, text string) {
	s.files[file] = &fstest.MapFile{Data: []byte(text + "\n")}
}

func (s *simulation) writePort(file, text string) {
	s.write(path.Join(sysDevices, s.device, "ports/1", file), text)
}

// complaints lists the findings that did not pass, as "status check cause".
func complaints(findings []Finding) string {
	var list []string
	for _, f := range findings {
		if f.Status != Passed {
			list = append(list, strings.TrimSpace(fmt.Sprint(f.Status, " ", f.Check, " ", f.Cause)))
		}
	}
	return strings.Join(list, ", ")
}

func TestSurveyPassesEveryDeviceWithRC(t *testing.T) {
	for _, profile := range simdev.Profiles() {
		s := simulate(t, profile)
		ports := s.survey()
		if profile.NoRC {
			assert.Empty(t, ports)
			assert.Equal(t, "failed ports no_rc", complaints(s.findings))
		} else {
			assert.Len(t, ports, 1, profile.Name)
			assert.Empty(t, complaints(s.findings), profile.Name)
		}
	}
}

func TestSurveyNamesTheCause(t *testing.T) {
	roce, fabric := simdev.MLX5(), simdev.QIB()
	bareRoCE, bareFabric, tiny := roce, fabric, roce
	bareRoCE.NoIPoIB, bareFabric.NoIPoIB, tiny.MTU = true, true, 512
	unsupported := func() (verbs.Driver, error) { return nil, fmt.Errorf("no: %w", errors.ErrUnsupported) }

	for name, c := range map[string]struct {
		profile simdev.Profile
		spoil   func(*simulation)
		ports   int
		want    string
		says    string
	}{
		"another system": {roce, func(s *simulation) { s.os, s.load = "darwin", unsupported }, 0, "failed libraries not_linux", "this is darwin"},
		"no cgo":         {roce, func(s *simulation) { s.load = unsupported }, 0, "failed libraries no_cgo", "the kernel has mlx5_0"},
		"no cgo and no device": {roce, func(s *simulation) { s.load = unsupported; clear(s.files) },
			0, "failed libraries no_cgo, failed devices no_device", "netdev INTERFACE"},
		"hidden /sys":     {roce, func(s *simulation) { clear(s.files) }, 1, "", "active, RoCE"},
		"another name":    {roce, func(s *simulation) { s.selector.Device = "mlx5_9" }, 0, "failed devices wrong_device", "has mlx5_0"},
		"capital letters": {roce, func(s *simulation) { s.selector.Device = "MLX5_0" }, 1, "", "mlx5_0:1"},
		"another port":    {roce, func(s *simulation) { s.selector.Port = 2 }, 0, "failed ports wrong_device", "1 to 1"},
		"no ib_uverbs":    {roce, func(s *simulation) { delete(s.files, sysVerbs+"/uverbs0/ibdev") }, 0, "failed permissions no_module", "modprobe ib_uverbs"},
		"a device cgroup": {roce, func(s *simulation) { s.refused["uverbs0"] = syscall.EPERM }, 0, "failed permissions no_permission", "DeviceAllow"},
		"a broken device": {roce, func(s *simulation) { s.sim.Fail("Open", syscall.EIO, -1) }, 0, "failed ports device", "dmesg"},
		"no rdma_ucm": {roce, func(s *simulation) {
			delete(s.files, sysCM+"/dev")
			s.refused["rdma_cm"] = syscall.ENOENT
			s.sim.Fail("OpenCM", syscall.ENODEV, -1)
		}, 0, "failed permissions no_module, skipped addresses", "modprobe rdma_ucm"},
		"no subnet manager": {fabric, func(s *simulation) {
			s.sim.SetPortState(s.device, verbs.PortInit)
			s.writePort("state", "2: INIT")
			s.writePort("link_layer", "InfiniBand")
		}, 0, "failed ports no_subnet_manager", "opensm"},
		"InfiniBand without an address": {bareFabric, func(*simulation) {}, 1, "", "needs none"},
		"RoCE without an address":       {bareRoCE, func(*simulation) {}, 0, "failed addresses no_address", "dev ens1"},
		"small packets":                 {tiny, func(*simulation) {}, 1, "warning mtu small_mtu", "ip link set ens1 mtu"},
		"packets that do not fit":       {roce, func(s *simulation) { s.write("sys/class/net/ens1/mtu", "1024") }, 1, "warning mtu small_mtu", "do not fit"},
		"Linux's default limit":         {roce, func(s *simulation) { s.sim.SetLockLimit(8 << 20) }, 1, "", "8 MiB"},
	} {
		t.Run(name, func(t *testing.T) {
			s := simulate(t, c.profile)
			c.spoil(s)
			require.Len(t, s.survey(), c.ports)
			assert.Equal(t, c.want, complaints(s.findings))
			assert.Contains(t, Report{Findings: s.findings}.String(), c.says)
		})
	}
}
