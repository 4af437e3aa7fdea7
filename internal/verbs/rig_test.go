//go:build linux && cgo

package verbs

import (
	"context"
	"io"
	"net/netip"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/verbline/verbline/internal/testbed"
)

// patience bounds waits that only a defect makes long.
const patience = 30 * time.Second

const (
	testDepth  = 48
	bufferSize = 64 << 10
)

var testCaps = QPCaps{SendDepth: 32, RecvDepth: 16, Inline: 80}

func eachDevice(t *testing.T, test func(*testing.T, *rig)) {
	testbed.EachDevice(t, func(t *testing.T, name string) { test(t, newRig(t, name)) })
}

// A rig is an open device and one of its addresses. What it makes is closed when
// the test ends, in reverse.
type rig struct {
	tb     testing.TB
	name   string
	driver Driver
	dev    Device
	attr   DeviceAttr
	addr   netip.Addr
}

func newRig(tb testing.TB, name string) *rig {
	driver, err := System()
	require.NoError(tb, err)
	r := &rig{tb: tb, name: name, driver: driver}
	r.dev, err = driver.Open(name)
	r.own(r.dev, err)
	r.attr, err = r.dev.Attr()
	require.NoError(tb, err)

	groups, err := driver.Addresses()
	require.NoError(tb, err)
	var addrs []netip.Addr
	for _, group := range groups {
		addrs = append(addrs, group.Addrs...)
	}
	cm := r.newCM()
	for _, addr := range addrs {
		if id := r.newID(cm); id.Bind(netip.AddrPortFrom(addr, 0)) == nil {
			if bound, _ := id.Device(); bound == name {
				r.addr = addr
				return r
			}
		}
	}
	require.FailNow(tb, "no address", "%s has none of %v", name, addrs)
	return nil
}

func (r *rig) own(c io.Closer, err error) {
	r.tb.Helper()
	require.NoError(r.tb, err)
	r.tb.Cleanup(func() { assert.NoError(r.tb, c.Close(), "close %T", c) })
}

func (r *rig) newCM() CM {
	cm, err := r.driver.OpenCM()
	r.own(cm, err)
	return cm
}

func (r *rig) newID(cm CM) CMID {
	id, err := cm.NewID()
	r.own(id, err)
	return id
}

func (r *rig) newCQ(depth int, tag uint64) CQ {
	cq, err := r.dev.NewCQ(depth, tag)
	r.own(cq, err)
	return cq
}

func (r *rig) newQP(cq CQ, caps QPCaps, tag uint64) QP {
	qp, err := r.dev.NewQP(cq, caps, tag)
	r.own(qp, err)
	return qp
}

type buffer struct {
	Region
	bytes []byte
	addr  uint64
}

func (r *rig) newBuffer(access Access) buffer {
	mem, err := unix.Mmap(-1, 0, bufferSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	require.NoError(r.tb, err)
	r.tb.Cleanup(func() { assert.NoError(r.tb, unix.Munmap(mem)) })
	region, err := r.dev.Register(mem, access)
	r.own(region, err)
	return buffer{Region: region, bytes: mem, addr: uint64(uintptr(unsafe.Pointer(&mem[0])))}
}

func (b buffer) recv(id uint64, offset, n int) Recv {
	return Recv{ID: id, Addr: b.addr + uint64(offset), Len: uint32(n), LKey: b.LKey()}
}

// An end is one side of a connection.
type end struct {
	*rig
	cm  CM
	id  CMID
	buf buffer
	cq  CQ
	qp  QP
}

func (r *rig) newEnd(caps QPCaps, tag uint64) *end {
	e := &end{rig: r, cm: r.newCM(), buf: r.newBuffer(LocalWrite | RemoteWrite)}
	e.cq = r.newCQ(caps.SendDepth+caps.RecvDepth, tag)
	e.qp = r.newQP(e.cq, caps, tag)
	return e
}

func (e *end) expect(want CMEventType, id CMID) CMEvent {
	e.tb.Helper()
	event, err := e.cm.NextEvent()
	require.NoError(e.tb, err)
	require.Equal(e.tb, want, event.Type, "status %d", event.Status)
	require.Equal(e.tb, id.Tag(), event.Tag)
	return event
}

func (e *end) move(states ...QPState) {
	e.tb.Helper()
	for _, state := range states {
		attr, mask, err := e.id.QPAttr(state)
		require.NoError(e.tb, err)
		require.NoError(e.tb, e.qp.Modify(&attr, mask), "to state %d", state)
	}
}

func (e *end) param(private string) ConnParam {
	return ConnParam{QPNum: e.qp.Num(), PrivateData: []byte(private), ReadsIn: 1, ReadsOut: 1, RetryCount: 6}
}

func (e *end) listen() CMID {
	listener := e.newID(e.cm)
	require.NoError(e.tb, listener.Bind(netip.AddrPortFrom(e.addr, 0)))
	require.NoError(e.tb, listener.Listen(16))
	return listener
}

func (e *end) dial(to netip.AddrPort) {
	e.id = e.newID(e.cm)
	require.NoError(e.tb, e.id.SetTOS(0x20))
	require.NoError(e.tb, e.id.ResolveAddr(netip.Addr{}, to, patience))
	e.expect(CMAddrResolved, e.id)
	require.NoError(e.tb, e.id.ResolveRoute(patience))
	e.expect(CMRouteResolved, e.id)
	e.move(StateInit)
	require.NoError(e.tb, e.id.Connect(context.Background(), e.param("hello")))
}

func (e *end) request(listener CMID) {
	event := e.expect(CMConnectRequest, listener)
	e.id = event.NewID
	e.own(e.id, nil)
	require.NotEqual(e.tb, listener.Tag(), e.id.Tag())
	require.Equal(e.tb, "hello", strings.TrimRight(string(event.Param.PrivateData), "\x00"))
}

func (e *end) accept(listener CMID) {
	e.request(listener)
	e.move(StateInit, StateRTR, StateRTS)
	require.NoError(e.tb, e.id.Accept(e.param("welcome")))
}

func (e *end) finishDial() {
	want := CMConnectResponse
	if e.attr.IWARP {
		want = CMEstablished
	}
	event := e.expect(want, e.id)
	require.Equal(e.tb, "welcome", strings.TrimRight(string(event.Param.PrivateData), "\x00"))
	if !e.attr.IWARP {
		e.move(StateRTR, StateRTS)
		require.NoError(e.tb, e.id.Establish())
	}
}

const (
	clientTag = 1
	serverTag = 2
)

func (r *rig) connect(caps QPCaps) (client, server *end) {
	client, server = r.newEnd(caps, clientTag), r.newEnd(caps, serverTag)
	listener := server.listen()
	client.dial(listener.LocalAddr())
	server.accept(listener)
	client.finishDial()
	server.expect(CMEstablished, server.id)
	return client, server
}

func (e *end) postRecv(recvs ...Recv) {
	e.tb.Helper()
	require.NoError(e.tb, e.qp.Post(recvs, nil, nil))
}

func (e *end) send(text string, flags SendFlags) {
	e.tb.Helper()
	send := Send{Op: OpSend, Len: uint32(len(text)), Flags: Inline | flags}
	require.NoError(e.tb, e.qp.Post(nil, []Send{send}, []byte(text)))
}

// wait takes exactly n completions.
func (e *end) wait(n int) []Completion {
	e.tb.Helper()
	defer time.AfterFunc(patience, e.cq.Interrupt).Stop()
	out := make([]Completion, n)
	for got := 0; got < n; {
		k, err := e.cq.Wait(out[got:])
		require.NoError(e.tb, err)
		require.NotZero(e.tb, k, "only %d of %d completions came", got, n)
		got += k
	}
	return out
}

func (e *end) succeed(n int) []Completion {
	e.tb.Helper()
	out := e.wait(n)
	for _, c := range out {
		require.Equal(e.tb, Success, c.Status, "request %d", c.ID)
	}
	return out
}
