package conn_test

import (
	"net"
	"net/netip"
	"os"
	"reflect"
	"regexp"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/simdev"
)

func TestInvalidConfigNamesFieldAndWhatIsAllowed(t *testing.T) {
	for _, c := range []struct {
		cfg            conn.Config
		field, allowed string
	}{
		{conn.Config{Mode: 3}, "Mode", "Auto, RequireRDMA or TCPOnly"},
		{conn.Config{Mode: -1}, "Mode", "Auto, RequireRDMA or TCPOnly"},
		{conn.Config{Device: "mlx5_0:0"}, "Device", "mlx5_0:1"},
		{conn.Config{MaxPinned: -1}, "MaxPinned", "a number of bytes"},
		{conn.Config{EagerLimit: -1}, "EagerLimit", "a number of bytes"},
		{conn.Config{MaxMessage: -1}, "MaxMessage", "a number of bytes"},
		{conn.Config{RDMAPort: -1}, "RDMAPort", "1 to 65535"},
		{conn.Config{RDMAPort: 65536}, "RDMAPort", "1 to 65535"},
		{conn.Config{TrafficClass: -1}, "TrafficClass", "0 to 255"},
		{conn.Config{TrafficClass: 256}, "TrafficClass", "0 to 255"},
		{conn.Config{KeepAlive: time.Second}, "KeepAlive", "4s or more"},
		{conn.Config{HelloWait: -1}, "HelloWait", "0 for the default"},
		{conn.Config{PathTimeout: -1}, "PathTimeout", "0 for the default"},
		{conn.Config{Networks: []netip.Prefix{{}}}, "Networks", "10.0.0.0/8"},
	} {
		transport, err := conn.NewTransport(c.cfg)
		assert.Nil(t, transport)
		assert.ErrorContains(t, err, "Config."+c.field)
		assert.ErrorContains(t, err, c.allowed)
	}
}

func TestBadVariableNamesItselfAndWhatIsAllowed(t *testing.T) {
	for _, c := range []struct{ name, value, allowed string }{
		{"VERBLINE_MODE", "off", "auto, rdma or tcp"},
		{"VERBLINE_DEVICE", "mlx5_0:one", "mlx5_0:1"},
		{"VERBLINE_MAX_PINNED", "lots", "64MiB"},
		{"VERBLINE_MAX_PINNED", "-1", "64MiB"},
		{"VERBLINE_MAX_PINNED", "1.5G", "a whole number"},
		{"VERBLINE_MAX_PINNED", "99999999999G", "64MiB"},
		{"VERBLINE_TRAFFIC_CLASS", "256", "0 to 255"},
		{"VERBLINE_TRAFFIC_CLASS", "-1", "0 to 255"},
		{"VERBLINE_LAZY_RDMA", "maybe", "yes or on"},
		{"VERBLINE_PATH_TIMEOUT", "30", "with its unit"},
		{"VERBLINE_PATH_TIMEOUT", "-1s", "a positive time"},
		{"VERBLINE_SERVICE_LEVEL", "16", "0 to 15"},
		{"VERBLINE_PARTITION", "8001", "0x0001"},
		{"VERBLINE_PARTITION", "0x8000", "0x0001"},
	} {
		t.Run(c.name+"="+c.value, func(t *testing.T) {
			renewDefault(t, c.name, c.value)
			_, newErr := conn.NewTransport(conn.Config{})
			_, listenErr := conn.Listen("tcp", "127.0.0.1:0")
			_, dialErr := conn.Dial("tcp", rig.ListenPlain(t).Addr().String())
			for _, err := range []error{newErr, listenErr, dialErr} {
				assert.ErrorContains(t, err, c.name)
				assert.ErrorContains(t, err, `"`+c.value+`"`)
				assert.ErrorContains(t, err, c.allowed)
			}
		})
	}
}

// renewDefault gives the test a default Transport that has read the variable.
func renewDefault(t *testing.T, name, value string) {
	t.Setenv(name, value)
	require.NoError(t, conn.Default().Close())
	t.Cleanup(func() { conn.Default().Close() })
}

func TestVariableSwitchesOffTheDefaultTransport(t *testing.T) {
	renewDefault(t, "VERBLINE_MODE", "tcp")
	c, err := conn.Dial("tcp", rig.ListenPlain(t).Addr().String())
	require.NoError(t, err)
	defer c.Close()
	assert.Equal(t, conn.ReasonDisabled, rig.FallbackOf(t, c).Reason)
	assert.Equal(t, 1, conn.Default().Stats().TCPConns)
}

func TestModeVariable(t *testing.T) {
	for _, value := range []string{"tcp", "TCP", " Tcp\t"} {
		t.Setenv("VERBLINE_MODE", value)
		r := rig.Simulate(t, simdev.MLX5(), conn.Config{}).Expecting(rig.TCP)
		a, _ := r.Pair()
		assert.Equal(t, conn.ReasonDisabled, rig.FallbackOf(t, a).Reason)
		r.Server.Stats()
		assert.Zero(t, r.Client.Sim.Calls()+r.Server.Sim.Calls(), "the devices are left alone")
	}
	for _, value := range []string{"", " ", "AUTO"} {
		t.Setenv("VERBLINE_MODE", value)
		a, b := rig.Simulate(t, simdev.MLX5(), conn.Config{}).Pair()
		rig.RequireRDMA(t, a, b)
		rig.SimulateHosts(t, nil, nil, conn.Config{}, conn.Config{}).Address()
	}

	t.Setenv("VERBLINE_MODE", " RDMA ")
	_, err := rig.NewParty(t, rig.NewFabric(t).NewHost(), conn.Config{}).Listen("tcp", "127.0.0.1:0")
	assert.Equal(t, conn.ReasonNoDevice, rig.ReasonOf(t, err).Reason)
}

func TestVariableChoosesTheDevice(t *testing.T) {
	two := []simdev.Profile{simdev.MLX5(), simdev.MLX5()}
	for value, want := range map[string]string{"mlx5_0": "mlx5_0", " mlx5_1 ": "mlx5_1", "mlx5_1:1": "mlx5_1", "MLX5_1": "mlx5_1"} {
		t.Setenv("VERBLINE_DEVICE", value)
		a, b := rig.SimulateHosts(t, two, two, rig.Strict, rig.Strict).Pair()
		assert.Equal(t, want, rig.InfoOf(t, a).Device)
		assert.Equal(t, want, rig.InfoOf(t, b).Device)
	}
}

func TestMaxPinnedVariable(t *testing.T) {
	for _, value := range []string{"67108864", "64M", "64MB", "64 MiB", " 64mib ", "65536k"} {
		t.Setenv("VERBLINE_MAX_PINNED", value)
		assert.EqualValues(t, 64*MiB, rig.Simulate(t, simdev.MLX5(), rig.Strict).Client.Stats().Budget, "%q", value)
	}
}

func TestTrafficClassVariable(t *testing.T) {
	for _, value := range []string{"106", " 106 ", "0x6a", "0X6A"} {
		t.Setenv("VERBLINE_TRAFFIC_CLASS", value)
		r := rig.Simulate(t, simdev.MLX5(), rig.Strict)
		r.Pair()
		assert.EqualValues(t, 106, r.Client.Sim.QPs()[0].Path.TrafficClass, "%q", value)
	}
}

func TestVariablesFillOnlyZeroFields(t *testing.T) {
	t.Setenv("VERBLINE_MODE", "tcp")
	t.Setenv("VERBLINE_DEVICE", "other")
	t.Setenv("VERBLINE_MAX_PINNED", "64M")
	t.Setenv("VERBLINE_TRAFFIC_CLASS", "106")
	r := rig.Simulate(t, simdev.MLX5(), conn.Config{Mode: conn.RequireRDMA, Device: "mlx5_0", MaxPinned: 8 * MiB, TrafficClass: 96})
	a, b := r.Pair()
	rig.RequireRDMA(t, a, b)
	assert.EqualValues(t, 8*MiB, r.Client.Stats().Budget)
	assert.EqualValues(t, 96, r.Client.Sim.QPs()[0].Path.TrafficClass)
}

func TestModeAsText(t *testing.T) {
	for mode, name := range map[conn.Mode]string{conn.Auto: "auto", conn.RequireRDMA: "rdma", conn.TCPOnly: "tcp"} {
		text, err := mode.MarshalText()
		require.NoError(t, err)
		assert.Equal(t, name, string(text))
		parsed := conn.Mode(-1)
		require.NoError(t, parsed.UnmarshalText(text))
		assert.Equal(t, mode, parsed)
	}
	assert.Equal(t, "Mode(7)", conn.Mode(7).String())
}

func TestOnlyTCPNetworksAreKnown(t *testing.T) {
	p := rig.NewParty(t, rig.NewFabric(t).NewHost(), conn.Config{})
	_, dialErr := p.DialContext(t.Context(), "udp", rig.ListenPlain(t).Addr().String())
	_, listenErr := p.Listen("unix", t.TempDir()+"/socket")
	for _, err := range []error{dialErr, listenErr} {
		assert.IsType(t, new(net.OpError), err)
		assert.ErrorAs(t, err, new(net.UnknownNetworkError))
	}
}

func TestEveryFieldIsDocumented(t *testing.T) {
	page, err := os.ReadFile("../docs/operations.md")
	require.NoError(t, err)
	for _, kind := range []reflect.Type{reflect.TypeFor[conn.Config](), reflect.TypeFor[conn.Stats](), reflect.TypeFor[conn.ConnStats](), reflect.TypeFor[conn.DeviceStats]()} {
		for _, field := range reflect.VisibleFields(kind) {
			row := regexp.MustCompile("(?m)^\\| [^|]*`" + field.Name + "`")
			assert.True(t, !field.IsExported() || row.Match(page), "no row for %v.%s", kind, field.Name)
		}
	}
}
