package conn

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/verbline/verbline/internal/handshake"
	"github.com/verbline/verbline/internal/size"
	"github.com/verbline/verbline/rdma"
)

// defaultEagerLimit is high enough that the writes of TLS and gRPC, 16 to 32 KiB
// and a header, need no rendezvous and no staging.
const defaultEagerLimit = 48 << 10

const defaultMaxMessage = 64 << 20

// A Config sets up a [Transport]. The zero value works.
//
// The variables VERBLINE_MODE, VERBLINE_DEVICE, VERBLINE_MAX_PINNED,
// VERBLINE_TRAFFIC_CLASS, VERBLINE_LAZY_RDMA, VERBLINE_PATH_TIMEOUT and
// VERBLINE_SHARED_MEMORY fill those fields where they are zero.
type Config struct {
	// Mode says whether RDMA is preferred, required or off.
	Mode Mode

	// Device limits RDMA to some devices or ports: a name such as "rxe0", one with a port
	// such as "qedr1:1", or a list such as "mlx5_0,mlx5_1:1", whose order does not matter.
	// Empty allows all. Connections are spread over the best of those that lead to the peer.
	Device string

	// MaxPinned gives the Transport a budget of its own, in bytes, as far as the
	// locked-memory limit allows. Zero shares the process's budget.
	MaxPinned int64

	// EagerLimit is the largest write that is sent eagerly; larger ones go by
	// rendezvous. Zero means 48 KiB.
	EagerLimit int

	// MaxMessage is the longest body of a message, in either direction. Zero
	// means 64 MiB.
	MaxMessage int

	// Spin is how long a blocked call polls before it parks. Zero adapts, up to
	// 50 µs, and a negative value never polls.
	Spin time.Duration

	// RDMAPort is where listeners take RDMA connections, for firewalls that must
	// know. On iWARP it is a TCP port, and must differ from the listener's. Zero
	// picks a free one.
	RDMAPort int

	// TrafficClass, from 0 to 255, picks the lossless queue on RoCE: it is the
	// DSCP value times 4, plus the ECN bits. Set it on both ends. Zero takes the
	// listener's, or else the path's.
	TrafficClass int

	// Networks, if not empty, limits RDMA to the addresses that lie in it.
	Networks []netip.Prefix

	// BypassProxy allows RDMA when a proxy or NAT lies between the two ends,
	// though it then escapes that proxy's encryption and policy. Both ends must
	// set it.
	BypassProxy bool

	// KeepAlive is about how long it takes to notice that the peer's host has
	// vanished; 4 s is the least. Zero leaves Go's default of 150 s, and a
	// negative value never notices. A stream that fell back to TCP is left to the
	// kernel, which takes longer while it has data in flight.
	KeepAlive time.Duration

	// ReusePort lets several listeners, in one process or many, share a TCP port.
	ReusePort bool

	// Dialer, if not nil, makes the TCP connections. Its Timeout and Deadline
	// cover the handshake too.
	Dialer *net.Dialer

	// Logger, if not nil, is told of fallbacks, failovers and refused clients. A
	// cause that repeats is logged once.
	Logger *slog.Logger

	// LazyRDMA begins connections on TCP, and moves each to RDMA once it has carried
	// 1 MiB or 200 transfers, counting both directions. Until then it pins nothing and has
	// no queue pair. Either end may set it. It has no effect if either has RequireRDMA,
	// or if the peer's release cannot move a connection later.
	LazyRDMA bool

	// HelloWait is how long a client may be silent after it has connected, before a
	// listener takes it for one without verbline. Where the server speaks first, each
	// such client is delayed by this much. Zero means 250 ms; 3 s at a listener for
	// messages, and 15 s under RequireRDMA, which can only turn the client away.
	//
	// A listener that has no room for new clients cuts the wait to 750 ms. With zero,
	// it waits up to 5 s for the clients of a host that is in a storm of dials. A stream
	// listener with TCPOnly, no library or no device has nothing to wait for: it
	// ignores HelloWait, and accepts a silent client in about 2 ms. With SharedMemory it
	// still waits for clients on its own host.
	HelloWait time.Duration

	// PathTimeout is about how long an RDMA path may lose everything that is sent, before
	// the connection fails over, or under RequireRDMA with no other rail, ends. Zero means
	// 1 s, or 30 s if either end has RequireRDMA. A value that one end sets holds for both,
	// and of two the shorter holds. Anything under 100 ms counts as that. Between hosts with
	// several ports, a connection moves sooner if another rail works.
	//
	// On RoCE and InfiniBand a device resends at most six times, so a lost packet can
	// hold a connection up for a seventh to two sevenths of this time.
	PathTimeout time.Duration

	// ShareKeys lets windows of the same bytes and rights have one key and one registration,
	// where the device has no memory windows or the memory is read-only. Otherwise each
	// has a registration of its own there.
	//
	// Set it only among peers that trust each other. A shared key works until the last of its
	// windows closes, so [Window.Revoke] then relies on the peer to stop using it.
	ShareKeys bool

	// Rails is the most ports that one message connection stripes its batches and large
	// bodies over, up to 16. Zero takes the peer's value, or else 4, and 1 never stripes.
	// Of two values the lower holds.
	Rails int

	// SharedMemory carries a connection through shared memory, in preference to RDMA, if
	// the peer is in this host's network namespace and sets it too. It needs Linux, but no
	// device, cgo or privilege. It has no effect under RequireRDMA or TCPOnly, and never
	// bypasses a proxy.
	//
	// A stream listener that sets it waits HelloWait for a silent client on its own
	// host, even if it has no device.
	SharedMemory bool
}

// A Mode says what a [Transport] does about RDMA.
type Mode int

// The modes.
const (
	// Auto uses RDMA where it works, and TCP elsewhere.
	Auto Mode = iota

	// RequireRDMA never carries data over TCP. Calls fail with the reason, and a
	// listener turns away the clients that it cannot reach over RDMA.
	RequireRDMA

	// TCPOnly uses TCP, and never opens a device.
	TCPOnly
)

var modeNames = []string{Auto: "auto", RequireRDMA: "rdma", TCPOnly: "tcp"}

func (m Mode) valid() bool { return m >= 0 && int(m) < len(modeNames) }

// String returns "auto", "rdma" or "tcp".
func (m Mode) String() string {
	if !m.valid() {
		return fmt.Sprintf("Mode(%d)", int(m))
	}
	return modeNames[m]
}

// MarshalText returns the same as String.
func (m Mode) MarshalText() ([]byte, error) { return []byte(m.String()), nil }

// UnmarshalText reads "auto", "rdma" or "tcp", in any letter case.
func (m *Mode) UnmarshalText(text []byte) error {
	i := slices.Index(modeNames, strings.ToLower(strings.TrimSpace(string(text))))
	if i < 0 {
		return fmt.Errorf("%q is not a mode: use auto, rdma or tcp", text)
	}
	*m = Mode(i)
	return nil
}

// withDefaults checks c, and returns it with the environment and the defaults filled in.
func (c Config) withDefaults() (Config, error) {
	if err := c.check(); err != nil {
		return c, err
	}
	c.EagerLimit = cmp.Or(c.EagerLimit, defaultEagerLimit)
	c.MaxMessage = cmp.Or(c.MaxMessage, defaultMaxMessage)
	c.Networks = slices.Clone(c.Networks)
	return c, errors.Join(
		fromEnv("VERBLINE_MODE", &c.Mode, parseMode),
		fromEnv("VERBLINE_DEVICE", &c.Device, parseDevice),
		fromEnv("VERBLINE_MAX_PINNED", &c.MaxPinned, size.Parse),
		fromEnv("VERBLINE_TRAFFIC_CLASS", &c.TrafficClass, parseTrafficClass),
		fromEnv("VERBLINE_LAZY_RDMA", &c.LazyRDMA, parseSwitch),
		fromEnv("VERBLINE_PATH_TIMEOUT", &c.PathTimeout, parseTimeout),
		fromEnv("VERBLINE_SHARED_MEMORY", &c.SharedMemory, parseSwitch),
	)
}

func (c Config) check() error {
	invalid := func(field string, value int64, allowed string) error {
		return fmt.Errorf("verbline: Config.%s is %d: use %s", field, value, allowed)
	}
	_, badDevice := rdma.ParseSelector(c.Device)
	switch {
	case !c.Mode.valid():
		return invalid("Mode", int64(c.Mode), "Auto, RequireRDMA or TCPOnly")
	case badDevice != nil:
		return fmt.Errorf("verbline: Config.Device: %w", badDevice)
	case c.MaxPinned < 0:
		return invalid("MaxPinned", c.MaxPinned, "a number of bytes, or 0 for the process's budget")
	case c.EagerLimit < 0:
		return invalid("EagerLimit", int64(c.EagerLimit), "a number of bytes, or 0 for the default")
	case c.MaxMessage < 0:
		return invalid("MaxMessage", int64(c.MaxMessage), "a number of bytes, or 0 for the default")
	case c.Rails < 0 || c.Rails > handshake.MaxRails:
		return invalid("Rails", int64(c.Rails), fmt.Sprintf("1 to %d, or 0 for the default", handshake.MaxRails))
	case c.RDMAPort < 0 || c.RDMAPort > math.MaxUint16:
		return invalid("RDMAPort", int64(c.RDMAPort), "1 to 65535, or 0 for any free port")
	case c.TrafficClass < 0 || c.TrafficClass > math.MaxUint8:
		return invalid("TrafficClass", int64(c.TrafficClass), "0 to 255")
	case c.KeepAlive > 0 && c.KeepAlive < minKeepAlive:
		return fmt.Errorf("verbline: Config.KeepAlive is %v: use %v or more, 0 for the default, or a negative value for none", c.KeepAlive, minKeepAlive)
	case c.HelloWait < 0:
		return fmt.Errorf("verbline: Config.HelloWait is %v: use a positive time, or 0 for the default", c.HelloWait)
	case c.PathTimeout < 0:
		return fmt.Errorf("verbline: Config.PathTimeout is %v: use a positive time, or 0 for the default", c.PathTimeout)
	case slices.ContainsFunc(c.Networks, func(p netip.Prefix) bool { return !p.IsValid() }):
		return errors.New("verbline: Config.Networks has an invalid prefix: use ones such as 10.0.0.0/8")
	}
	return nil
}

// fromEnv fills a zero field from a variable that is set.
func fromEnv[T comparable](name string, field *T, parse func(string) (T, error)) (err error) {
	var zero T
	text := strings.TrimSpace(os.Getenv(name))
	if text == "" || *field != zero {
		return nil
	}
	*field, err = parse(text)
	if err != nil {
		return fmt.Errorf("verbline: %s: %w", name, err)
	}
	return nil
}

func parseMode(text string) (m Mode, err error) {
	err = m.UnmarshalText([]byte(text))
	return m, err
}

func parseDevice(text string) (string, error) {
	_, err := rdma.ParseSelector(text)
	return text, err
}

func parseSwitch(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "1", "true", "yes", "on":
		return true, nil
	case "0", "false", "no", "off":
		return false, nil
	}
	return false, fmt.Errorf("%q is neither on nor off: use 1, true, yes or on, or else 0, false, no or off", text)
}

func parseTimeout(text string) (time.Duration, error) {
	d, err := time.ParseDuration(strings.ToLower(text))
	if err != nil || d < 0 {
		return 0, fmt.Errorf("%q is not a time-out: use a positive time with its unit, such as 500ms or 30s, or 0 for the default", text)
	}
	return d, nil
}

func parseTrafficClass(text string) (int, error) {
	base := 10
	digits, hex := strings.CutPrefix(strings.ToLower(text), "0x")
	if hex {
		base = 16
	}
	class, err := strconv.ParseUint(digits, base, 8)
	if err != nil {
		return 0, fmt.Errorf("%q is not a traffic class: use 0 to 255", text)
	}
	return int(class), nil
}
