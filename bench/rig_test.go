package bench

import (
	"context"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/conn"
)

var onTCP = conn.Config{Mode: conn.TCPOnly}

func transports(t *testing.T, config conn.Config, n int) (all []*conn.Transport) {
	for range n {
		transport, err := conn.NewTransport(config)
		require.NoError(t, err)
		t.Cleanup(func() { transport.Close() })
		all = append(all, transport)
	}
	return all
}

// A rig is a listener on loopback.
type rig struct {
	t       *testing.T
	config  conn.Config
	address string
	visits  chan Visit
}

// newRig serves until the test ends. If tamper is set, the listener's
// connections go through it.
func newRig(t *testing.T, config conn.Config, tamper func(net.Conn) net.Conn) *rig {
	return newRigOn(t, transports(t, config, 1)[0], config, tamper)
}

// newRigOn is newRig with a given Transport for the listener.
func newRigOn(t *testing.T, transport *conn.Transport, config conn.Config, tamper func(net.Conn) net.Conn) *rig {
	l, err := transport.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	r := &rig{t, config, l.Addr().String(), make(chan Visit, 100)}
	if tamper != nil {
		l = tampering{l, tamper}
	}
	served := make(chan error)
	go func() { served <- Serve(t.Context(), transport, l, func(v Visit) { r.visits <- v }) }()
	t.Cleanup(func() { require.ErrorIs(t, <-served, context.Canceled) })
	return r
}

// run brings all the ranks that the plan needs.
func (r *rig) run(plan Plan) ([]Row, error) {
	return r.join(r.t.Context(), plan, transports(r.t, r.config, max(plan.Ranks-1, 1)))
}

func (r *rig) join(ctx context.Context, plan Plan, with []*conn.Transport) (rows []Row, err error) {
	err = Run(ctx, r.address, plan, with, func(row Row) error {
		rows = append(rows, row)
		return nil
	})
	return rows, err
}

func (r *rig) requireServing() {
	rows, err := r.run(Plan{Benchmark: "pingpong", MaxSize: 1, Iterations: 1})
	require.NoError(r.t, err)
	require.Len(r.t, rows, 1)
}

func (r *rig) dial() net.Conn {
	c, err := net.Dial("tcp", r.address)
	require.NoError(r.t, err)
	r.t.Cleanup(func() { c.Close() })
	return c
}

// joinByHand sends a join with the given JSON for its plan.
func (r *rig) joinByHand(plan string) net.Conn {
	c := r.dial()
	require.NoError(r.t, writeGreeting(c, clientGreeting))
	_, err := readGreeting(c, listenerGreeting)
	require.NoError(r.t, err)
	require.NoError(r.t, writeMessage(c, message{Join: &join{Plan: []byte(plan)}}))
	return c
}

type tampering struct {
	net.Listener
	tamper func(net.Conn) net.Conn
}

func (l tampering) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.tamper(c), nil
}

// payload is a size that no control message has, nor the tail of one.
const payload = 4000

// onPayload returns a tamper that calls f before each write, and after each
// read, of a whole payload.
func onPayload(f func(c net.Conn, p []byte)) func(net.Conn) net.Conn {
	return func(c net.Conn) net.Conn { return hooked{c, f} }
}

type hooked struct {
	net.Conn
	f func(net.Conn, []byte)
}

func (c hooked) Write(p []byte) (int, error) {
	if len(p) == payload {
		p = append([]byte(nil), p...)
		c.f(c.Conn, p)
	}
	return c.Conn.Write(p)
}

func (c hooked) Read(p []byte) (int, error) {
	if len(p) != payload {
		return c.Conn.Read(p)
	}
	n, err := io.ReadFull(c.Conn, p)
	if err == nil {
		c.f(c.Conn, p)
	}
	return n, err
}

// benchmarksOn lists those that run on an API.
func benchmarksOn(api API) []Benchmark {
	return slices.DeleteFunc(Benchmarks(), func(b Benchmark) bool { return !slices.Contains(b.APIs, api) })
}

// brief returns a short checked plan for b, with ranks that fill no tree.
func brief(b Benchmark, api API, least, most int) Plan {
	plan := Plan{Benchmark: b.Name, API: api, MinSize: least, MaxSize: most, Iterations: 2, Warmup: 1, Check: true}
	if b.fixedSize {
		plan.MinSize, plan.MaxSize = b.unit, b.unit
	}
	if b.Bandwidth {
		plan.Window = 3
	}
	if b.connections > 1 {
		plan.Connections = 3
	}
	if b.Collective {
		plan.Ranks = 6
	}
	return plan
}
