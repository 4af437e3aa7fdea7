package rdma

import (
	"context"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/simdev"
	"github.com/verbline/verbline/internal/testbed"
	"github.com/verbline/verbline/internal/verbs"
)

// patience bounds waits that only a defect makes long.
const patience = 30 * time.Second

// A rig is a dialling host and a listening one. What it makes is closed when the
// test ends, and nothing may then be left.
type rig struct {
	*testing.T
	ctx            context.Context
	client, server *Host
	opts           Options

	// Only on the simulated device.
	fabric               *simdev.Fabric
	clientSim, serverSim *simdev.Host
}

func newRig(t *testing.T, client, server verbs.Driver) *rig {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	return &rig{T: t, ctx: ctx, client: NewHost(client), server: NewHost(server)}
}

// simulate runs test in virtual time, with one device a host.
func simulate(t *testing.T, client, server simdev.Profile, test func(*rig)) {
	simulateHosts(t, []simdev.Profile{client}, []simdev.Profile{server}, test)
}

func simulateHosts(t *testing.T, client, server []simdev.Profile, test func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		fabric := simdev.NewFabric()
		clientSim, serverSim := fabric.NewHost(client...), fabric.NewHost(server...)
		r := newRig(t, clientSim, serverSim)
		r.fabric, r.clientSim, r.serverSim = fabric, clientSim, serverSim
		t.Cleanup(func() {
			time.Sleep(4 * tidyEvery) // Without Trim: a Host must let go by itself.
			assert.Empty(t, fabric.Violations())
			assert.Zero(t, clientSim.Live())
			assert.Zero(t, serverSim.Live())
			r.checkBudgetsAreWhole()
		})
		test(r)
	})
}

func onMLX5(t *testing.T, test func(*rig)) { simulate(t, simdev.MLX5(), simdev.MLX5(), test) }

// eachProfile runs test on every simulated device that has RC.
func eachProfile(t *testing.T, test func(*rig)) {
	for _, p := range simdev.Profiles() {
		if !p.NoRC {
			t.Run(p.Name, func(t *testing.T) { simulate(t, p, p, test) })
		}
	}
}

// eachDevice runs test on every real device, with both hosts in this process.
func eachDevice(t *testing.T, test func(*rig)) {
	testbed.EachDevice(t, func(t *testing.T, name string) { test(newDeviceRig(t, name)) })
}

func newDeviceRig(t *testing.T, name string) *rig {
	driver, err := verbs.System()
	require.NoError(t, err)
	r := newRig(t, driver, driver)
	r.opts.Selector.Device = name

	// librdmacm opens each device on first use, and keeps it.
	require.NotEmpty(t, r.client.sources(r.ctx, r.opts.Selector))
	r.client.Trim()
	pinned, files := driver.Memory().Pinned, descriptors(t)
	t.Cleanup(func() {
		r.client.Trim()
		r.server.Trim()
		r.checkBudgetsAreWhole()
		assert.Equal(t, pinned, driver.Memory().Pinned)
		assert.Equal(t, files, descriptors(t))
	})
	return r
}

func descriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	return len(entries)
}

func (r *rig) checkBudgetsAreWhole() {
	for _, h := range []*Host{r.client, r.server} {
		h.budget.mu.Lock()
		assert.Zero(r, h.budget.booked)
		assert.Zero(r, h.budget.idleSlabs.Load())
		h.budget.mu.Unlock()
	}
}

func (r *rig) listen() (*Listener, <-chan *Request) {
	requests := make(chan *Request, backlog)
	l := r.server.Listen(0, r.opts, func(req *Request) { requests <- req })
	r.Cleanup(func() {
		l.Close()
		for len(requests) > 0 {
			(<-requests).Reject()
		}
	})
	return l, requests
}

func (r *rig) endpoints(l *Listener) []Endpoint {
	r.Helper()
	endpoints, err := l.Endpoints()
	require.NoError(r, err)
	return endpoints
}

// An end is a queue pair, and what must be let go of before and after it.
type end struct {
	*QueuePair
	r       *rig
	targets []*Target
	buffers []*Buffer
}

func (r *rig) own(q *QueuePair, err error) (*end, error) {
	if err != nil {
		return nil, err
	}
	e := &end{QueuePair: q, r: r}
	r.Cleanup(e.close)
	return e, nil
}

func (e *end) close() {
	if e.QueuePair == nil {
		return
	}
	e.Stop()
	for _, target := range e.targets {
		target.Close()
	}
	e.Close()
	for _, b := range e.buffers {
		b.Release()
	}
	e.QueuePair = nil
}

const greeting = "a token"

// tryConnect takes both sides through rdma_cm and the proof. Each gives up when
// the other fails, as it would on hearing so over TCP.
func (r *rig) tryConnect(to Endpoint, requests <-chan *Request) (client, server *end, err error) {
	ctx, cancel := context.WithCancelCause(r.ctx)
	defer cancel(nil)
	if client, err = r.own(r.client.Resolve(ctx, to.Addr, r.opts)); err != nil {
		return nil, nil, err
	}
	if err := client.ExpectProof(); err != nil {
		return client, nil, err
	}
	mtu := client.Port().MTU
	err = together(cancel, func() error {
		return client.Connect(ctx, []byte(greeting), to.MTU)
	}, func() (err error) {
		select {
		case req := <-requests:
			assert.Equal(r, greeting, strings.TrimRight(string(req.Data()), "\x00"))
			if server, err = r.own(req.QueuePair()); err != nil {
				return err
			}
		case <-ctx.Done():
			return contextError(ctx, "await a request", "")
		}
		if err := server.ExpectProof(); err != nil {
			return err
		}
		return server.Accept(ctx, mtu)
	})
	if err == nil {
		err = r.prove(client, server)
	}
	return client, server, err
}

func (r *rig) prove(client, server *end) error {
	ctx, cancel := context.WithCancelCause(r.ctx)
	defer cancel(nil)
	return together(cancel, func() error { return client.Prove(ctx, true) }, func() error { return server.Prove(ctx, false) })
}

// together runs both steps, and returns the first failure.
func together(cancel context.CancelCauseFunc, steps ...func() error) (first error) {
	results := make(chan error)
	for _, step := range steps {
		go func() { results <- step() }()
	}
	for range steps {
		if err := <-results; err != nil && first == nil {
			first = err
			cancel(err)
		}
	}
	return first
}

func (r *rig) connect() (client, server *end) {
	r.Helper()
	l, requests := r.listen()
	client, server, err := r.tryConnect(r.endpoints(l)[0], requests)
	require.NoError(r, err)
	return client, server
}

func (r *rig) tryByHand() (client, server *end, err error) {
	var (
		sites [2]LocalSite
		ids   [2]Identity
		ends  [2]*end
		hosts = [2]*Host{r.client, r.server}
	)
	for i, h := range hosts {
		all, err := h.Sites(r.opts.Selector, true)
		if err != nil {
			return nil, nil, err
		} else if len(all) == 0 {
			return nil, nil, errNoSite
		}
		sites[i] = all[0]
	}
	ids[1].Site = sites[1].Site // The dialler answers an offer, and the listener an identity.
	for i, h := range hosts {
		q, id, err := h.QueuePairAt(sites[i], ids[1-i].Site, r.opts)
		if ends[i], err = r.own(q, err); err != nil {
			return nil, nil, err
		}
		if ids[i], err = id, q.ExpectProof(); err != nil {
			return nil, nil, err
		}
	}
	for i, e := range ends {
		if err := e.Join(ids[1-i]); err != nil {
			return nil, nil, err
		}
	}
	return ends[0], ends[1], r.prove(ends[0], ends[1])
}

var errNoSite = opError("find a site", "", ErrNoDevice)

func (r *rig) connectByHand() (client, server *end) {
	r.Helper()
	client, server, err := r.tryByHand()
	require.NoError(r, err)
	return client, server
}

// lone returns a client's queue pair that is not connected, for its pools.
func (r *rig) lone() (*end, error) {
	return r.own(r.client.newQueuePair(r.clientSim.DeviceNames()[0], 1))
}

func (r *rig) mustLone() *end {
	r.Helper()
	e, err := r.lone()
	require.NoError(r, err)
	return e
}

func (r *rig) serverAddr() netip.AddrPort {
	return netip.AddrPortFrom(r.serverSim.DeviceAddrs(r.serverSim.DeviceNames()[0])[0], 1)
}

func (e *end) tryBorrow(class Class) (*Buffer, error) {
	b, err := e.Borrow(class)
	if err == nil {
		e.buffers = append(e.buffers, b)
	}
	return b, err
}

func (e *end) borrow(class Class) *Buffer {
	e.r.Helper()
	b, err := e.tryBorrow(class)
	require.NoError(e.r, err)
	return b
}

// borrowAll borrows until it is refused.
func (e *end) borrowAll(class Class) (n int, refusal error) {
	for ; ; n++ {
		if _, err := e.tryBorrow(class); err != nil {
			return n, err
		}
	}
}

func (e *end) releaseAll() {
	for _, b := range e.buffers {
		b.Release()
	}
	e.buffers = nil
}

// expose returns a target whose key holds for the peer.
func (e *end) expose(peer *end, size int) *Target {
	e.r.Helper()
	target, err := e.Expose(size, size)
	require.NoError(e.r, err)
	e.targets = append(e.targets, target)
	if target.NeedsBind() {
		require.NoError(e.r, e.Bind(0, target))
	}
	e.sendTo(peer, Floor, []byte("the key"))
	return target
}

func (e *end) revoke(target *Target) {
	e.targets = slices.DeleteFunc(e.targets, func(other *Target) bool { return other == target })
	target.Close()
}

func (e *end) next() Completion {
	e.r.Helper()
	defer time.AfterFunc(patience, e.Interrupt).Stop()
	done := make([]Completion, 1)
	n, err := e.Wait(done)
	require.NoError(e.r, err)
	require.Equal(e.r, 1, n, "no completion came")
	return done[0]
}

func (e *end) succeed() Completion {
	e.r.Helper()
	c := e.next()
	require.Zero(e.r, c.Status, "%v", e.Explain(c))
	return c
}

func (e *end) receive(class Class) *Buffer {
	e.r.Helper()
	b := e.borrow(class)
	require.NoError(e.r, e.Post([]Recv{{Addr: b.Addr(), Len: uint32(len(b.Bytes())), LKey: b.LKey()}}, nil, nil))
	return b
}

func (e *end) post(s Send, class Class, data []byte) {
	e.r.Helper()
	b := e.borrow(class)
	s.Flags, s.Addr, s.Len, s.LKey = Signalled, b.Addr(), uint32(copy(b.Bytes(), data)), b.LKey()
	require.NoError(e.r, e.Post(nil, []Send{s}, nil))
}

// sendTo sends data from one pooled buffer to another, and checks its arrival.
func (e *end) sendTo(peer *end, class Class, data []byte) {
	e.r.Helper()
	b := peer.receive(class)
	e.post(Send{Op: OpSend}, class, data)
	e.succeed()
	require.Equal(e.r, data, b.Bytes()[:peer.succeed().Len])
}

func (e *end) write(addr uint64, key uint32, data []byte) {
	e.r.Helper()
	e.post(Send{Op: OpWrite, RemoteAddr: addr, RKey: key}, Chunk, data)
}

// failures reports what OnFailure hears.
func (e *end) failures() <-chan error {
	failures := make(chan error, 2)
	e.OnFailure(func(err error) { failures <- err })
	return failures
}

func await[T any](r *rig, c <-chan T) T {
	r.Helper()
	select {
	case v := <-c:
		return v
	case <-r.ctx.Done():
		require.FailNow(r, "nothing came")
		panic("unreachable")
	}
}

func pattern(n int) []byte {
	data := make([]byte, n)
	for i := range data {
		data[i] = byte(i%251 + 1)
	}
	return data
}
