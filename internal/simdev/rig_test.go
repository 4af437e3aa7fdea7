package simdev

import (
	"io"
	"net/netip"
	"slices"
	"testing"
	"testing/synctest"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/verbs"
)

const (
	depth      = 4
	bufferSize = 16 << 10
)

// A rig is two hosts in virtual time. A test must account for every violation,
// and what it leaves open is closed in reverse, after which nothing may be live.
type rig struct {
	*testing.T
	*Fabric
	a, b      *end
	open      []io.Closer
	accounted int
}

// An end is a host with one of everything. Its buffer has only local rights.
type end struct {
	*Host
	r    *rig
	name string
	dev  verbs.Device
	cq   verbs.CQ
	qp   verbs.QP
	buf  buffer
	cm   verbs.CM
	id   verbs.CMID
}

const (
	cqTag = 1
	qpTag = 2
)

func runOn(t *testing.T, a, b Profile, test func(*rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		r := &rig{T: t, Fabric: NewFabric()}
		r.a, r.b = r.newEnd(a), r.newEnd(b)
		test(r)
		r.violated()
		for _, c := range slices.Backward(r.open) {
			if qp, ok := c.(verbs.QP); ok {
				_ = qp.Modify(&verbs.QPAttr{State: verbs.StateError}, verbs.MaskState)
			}
		}
		for _, c := range slices.Backward(r.open) {
			_ = c.Close() // A removed device may report an error.
		}
		assert.Zero(t, r.a.Live())
		assert.Zero(t, r.b.Live())
	})
}

func run(t *testing.T, p Profile, test func(*rig)) {
	t.Helper()
	runOn(t, p, p, test)
}

// runConnected runs test once a has dialled b.
func runConnected(t *testing.T, p Profile, test func(*rig)) {
	t.Helper()
	run(t, p, func(r *rig) {
		r.connect(r.a, r.b)
		test(r)
	})
}

func eachRC(t *testing.T, test func(*rig, Profile)) {
	for _, p := range Profiles() {
		if !p.NoRC {
			t.Run(p.Name, func(t *testing.T) { runConnected(t, p, func(r *rig) { test(r, p) }) })
		}
	}
}

// violated checks the violations since its last call.
func (r *rig) violated(want ...string) {
	r.Helper()
	got := r.Violations()[r.accounted:]
	require.Len(r, got, len(want))
	for i := range got {
		assert.Contains(r, got[i], want[i])
	}
	r.accounted += len(got)
}

func (r *rig) own(c io.Closer, err error) {
	r.Helper()
	require.NoError(r, err)
	r.open = append(r.open, c)
}

func (r *rig) close(c io.Closer) {
	r.Helper()
	require.NoError(r, c.Close())
	r.open = slices.DeleteFunc(r.open, func(other io.Closer) bool { return other == c })
}

func (r *rig) newEnd(p Profile) *end {
	e := &end{Host: r.NewHost(p), r: r, name: p.Name + "_0"}
	var err error
	e.dev, err = e.Open(e.name)
	r.own(e.dev, err)
	e.cm, err = e.OpenCM()
	r.own(e.cm, err)
	e.buf = e.register(verbs.LocalWrite)
	e.newQueues(2 * depth)
	return e
}

func (e *end) newQueues(entries int) {
	var err error
	e.cq, err = e.dev.NewCQ(entries, cqTag)
	e.r.own(e.cq, err)
	e.qp, err = e.dev.NewQP(e.cq, verbs.QPCaps{SendDepth: depth, RecvDepth: depth, Inline: 16}, qpTag)
	e.r.own(e.qp, err)
}

// another returns the same host with new queues.
func (e *end) another() *end {
	other := *e
	other.newQueues(2 * depth)
	return &other
}

type buffer struct {
	verbs.Region
	bytes []byte
	addr  uint64
}

func (e *end) register(access verbs.Access) buffer {
	mem := make([]byte, bufferSize)
	region, err := e.dev.Register(mem, access)
	e.r.own(region, err)
	return buffer{region, mem, uint64(uintptr(unsafe.Pointer(&mem[0])))}
}

func (e *end) newID() verbs.CMID {
	id, err := e.cm.NewID()
	e.r.own(id, err)
	return id
}

func (e *end) expect(want verbs.CMEventType) verbs.CMEvent {
	e.r.Helper()
	event, err := e.cm.NextEvent()
	require.NoError(e.r, err)
	require.Equal(e.r, want, event.Type)
	return event
}

func (e *end) event(want verbs.EventType, tag uint64) {
	e.r.Helper()
	event, err := e.dev.NextEvent()
	require.NoError(e.r, err)
	require.Equal(e.r, verbs.Event{Type: want, Tag: tag}, event)
}

func (e *end) attr(state verbs.QPState) (verbs.QPAttr, verbs.QPMask) {
	e.r.Helper()
	attr, mask, err := e.id.QPAttr(state)
	require.NoError(e.r, err)
	attr.Access |= verbs.RemoteWrite | verbs.RemoteRead
	return attr, mask
}

func (e *end) move(states ...verbs.QPState) {
	e.r.Helper()
	for _, state := range states {
		attr, mask := e.attr(state)
		require.NoError(e.r, e.qp.Modify(&attr, mask))
	}
}

func (e *end) stop() {
	require.NoError(e.r, e.qp.Modify(&verbs.QPAttr{State: verbs.StateError}, verbs.MaskState))
}

func (e *end) param() verbs.ConnParam {
	return verbs.ConnParam{QPNum: e.qp.Num(), ReadsIn: 1, ReadsOut: 1, RetryCount: 6}
}

func (e *end) listen(backlog int) netip.AddrPort {
	id := e.newID()
	require.NoError(e.r, id.Bind(netip.AddrPortFrom(e.DeviceAddrs(e.name)[0], 0)))
	require.NoError(e.r, id.Listen(backlog))
	return id.LocalAddr()
}

func (e *end) resolve(to netip.AddrPort) {
	e.id = e.newID()
	require.NoError(e.r, e.id.ResolveAddr(netip.Addr{}, to, 0))
	e.expect(verbs.CMAddrResolved)
	require.NoError(e.r, e.id.ResolveRoute(0))
	e.expect(verbs.CMRouteResolved)
	e.move(verbs.StateInit)
}

func (e *end) takeRequest() verbs.ConnParam {
	event := e.expect(verbs.CMConnectRequest)
	e.id = event.NewID
	e.r.own(e.id, nil)
	e.move(verbs.StateInit)
	return event.Param
}

// request leaves both in INIT, with b holding a's request.
func (r *rig) request(a, b *end) {
	a.resolve(b.listen(1))
	require.NoError(r, a.id.Connect(r.Context(), a.param()))
	b.takeRequest()
}

func (r *rig) connect(a, b *end) {
	r.request(a, b)
	b.move(verbs.StateRTR, verbs.StateRTS)
	r.finish(a, b)
}

func (r *rig) finish(a, b *end) {
	require.NoError(r, b.id.Accept(b.param()))
	if a.adapters[0].IWARP {
		a.expect(verbs.CMEstablished)
	} else {
		a.expect(verbs.CMConnectResponse)
		a.move(verbs.StateRTR, verbs.StateRTS)
		require.NoError(r, a.id.Establish())
	}
	b.expect(verbs.CMEstablished)
}

func (e *end) recv(size uint32) verbs.Recv {
	return verbs.Recv{ID: 100, Addr: e.buf.addr, Len: size, LKey: e.buf.LKey()}
}

// receive posts n receives that take the whole buffer.
func (e *end) receive(n int) {
	e.r.Helper()
	require.NoError(e.r, e.qp.Post(slices.Repeat([]verbs.Recv{e.recv(bufferSize)}, n), nil, nil))
}

func (e *end) send(size uint32) verbs.Send {
	return verbs.Send{Op: verbs.OpSend, Flags: verbs.Signalled, Addr: e.buf.addr, Len: size, LKey: e.buf.LKey()}
}

func (e *end) write(addr uint64, key, size uint32) verbs.Send {
	s := e.send(size)
	s.Op, s.RemoteAddr, s.RKey = verbs.OpWrite, addr, key
	return s
}

func (e *end) try(sends ...verbs.Send) error { return e.qp.Post(nil, sends, nil) }

func (e *end) post(sends ...verbs.Send) {
	e.r.Helper()
	require.NoError(e.r, e.try(sends...))
}

// polls checks the statuses of all that has completed.
func (e *end) polls(want ...verbs.Status) []verbs.Completion {
	e.r.Helper()
	out := make([]verbs.Completion, 4*depth)
	n, err := e.cq.Poll(out)
	require.NoError(e.r, err)
	var got []verbs.Status
	for _, c := range out[:n] {
		got = append(got, c.Status)
	}
	require.Equal(e.r, want, got)
	return out[:n]
}

func (e *end) wait() verbs.Completion {
	e.r.Helper()
	out := make([]verbs.Completion, 1)
	n, err := e.cq.Wait(out)
	require.NoError(e.r, err)
	require.Equal(e.r, 1, n)
	return out[0]
}
