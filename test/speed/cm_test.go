package speed

import (
	"context"
	"fmt"
	"net/netip"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"

	"github.com/verbline/verbline/internal/pages"
	"github.com/verbline/verbline/internal/rig"
	"github.com/verbline/verbline/internal/verbs"
)

// A cmEnd makes rdma_cm connections with the fewest calls that carry 64 B each way. Its
// device, channel and registered memory outlast them.
type cmEnd struct {
	device verbs.Device
	cm     verbs.CM
	addr   uint64
	lkey   uint32
	iwarp  bool
}

func newCMEnd(tb testing.TB, driver verbs.Driver, name string) *cmEnd {
	device, err := driver.Open(name)
	require.NoError(tb, err)
	attr, err := device.Attr()
	require.NoError(tb, err)
	mem, err := pages.Map(pages.Size)
	require.NoError(tb, err)
	region, err := device.Register(mem, verbs.LocalWrite)
	require.NoError(tb, err)
	cm, err := driver.OpenCM()
	require.NoError(tb, err)
	tb.Cleanup(func() {
		require.NoError(tb, rig.InTurn(cm.Close, region.Close, device.Close))
		pages.Unmap(mem)
	})
	return &cmEnd{device: device, cm: cm, addr: uint64(uintptr(unsafe.Pointer(&mem[0]))), lkey: region.LKey(), iwarp: attr.IWARP}
}

// listen listens on the first of the host's addresses that is on the device.
func (e *cmEnd) listen(tb testing.TB, driver verbs.Driver, device string) verbs.CMID {
	groups, err := driver.Addresses()
	require.NoError(tb, err)
	for _, group := range groups {
		id, err := e.cm.NewID()
		require.NoError(tb, err)
		if addr := group.Addrs[0]; !addr.IsLoopback() && id.Bind(netip.AddrPortFrom(addr, 0)) == nil {
			if name, _ := id.Device(); name == device {
				tb.Cleanup(func() { require.NoError(tb, id.Close()) })
				require.NoError(tb, id.Listen(1))
				return id
			}
		}
		require.NoError(tb, id.Close())
	}
	require.FailNow(tb, "no address is on "+device)
	return nil
}

// cmConnections returns a function that connects, exchanges 64 B, disconnects, and waits
// until both ends have destroyed what they made.
func cmConnections(tb testing.TB, clientHost, serverHost verbs.Driver, device string) (exchange func() error) {
	client, server := newCMEnd(tb, clientHost, device), newCMEnd(tb, serverHost, device)
	listener := server.listen(tb, serverHost, device)
	// On soft-iWARP, a SEND that comes before the listener has accepted can stay unread.
	accepted := make(chan struct{}, 1)
	return func() error {
		return rig.All(
			func() error { return server.serve(listener, accepted) },
			func() error { return client.dial(listener.LocalAddr(), accepted) })
	}
}

func (e *cmEnd) dial(to netip.AddrPort, accepted <-chan struct{}) error {
	id, err := e.cm.NewID()
	if err != nil {
		return err
	}
	c := &cmConn{cmEnd: e, id: id}
	return rig.InTurn(
		func() error { return id.ResolveAddr(netip.Addr{}, to, time.Second) }, c.expect(verbs.CMAddrResolved),
		func() error { return id.ResolveRoute(time.Second) }, c.expect(verbs.CMRouteResolved),
		c.makeQueues,
		func() error { return id.Connect(context.Background(), c.param()) },
		func() error {
			if e.iwarp { // There the kernel moves the queue pair.
				return c.expect(verbs.CMEstablished)()
			}
			return rig.InTurn(c.expect(verbs.CMConnectResponse), c.move(verbs.StateRTR), c.move(verbs.StateRTS), id.Establish)
		},
		func() error { <-accepted; return nil },
		c.send, c.receive, id.Disconnect, c.destroy)
}

func (e *cmEnd) serve(listener verbs.CMID, accepted chan<- struct{}) error {
	request, err := e.next(listener, verbs.CMConnectRequest)
	if err != nil {
		return err
	}
	c := &cmConn{cmEnd: e, id: request.NewID}
	return rig.InTurn(
		c.makeQueues, c.move(verbs.StateRTR), c.move(verbs.StateRTS),
		func() error { return c.id.Accept(c.param()) }, c.expect(verbs.CMEstablished),
		func() error { accepted <- struct{}{}; return nil },
		c.receive, c.send, c.expect(verbs.CMDisconnected), c.destroy)
}

// next passes over the events of ids that have been closed.
func (e *cmEnd) next(id verbs.CMID, want verbs.CMEventType) (verbs.CMEvent, error) {
	for {
		event, err := e.cm.NextEvent()
		switch {
		case err != nil, event.Tag == id.Tag() && event.Type == want:
			return event, err
		case event.Tag == id.Tag():
			return event, fmt.Errorf("event %d, with status %d, in place of event %d", event.Type, event.Status, want)
		}
	}
}

// A cmConn is one end of one connection.
type cmConn struct {
	*cmEnd
	id verbs.CMID
	cq verbs.CQ
	qp verbs.QP
}

func (c *cmConn) expect(want verbs.CMEventType) func() error {
	return func() error {
		_, err := c.next(c.id, want)
		return err
	}
}

func (c *cmConn) makeQueues() (err error) {
	c.cq, err = c.device.NewCQ(2, 0)
	if err != nil {
		return err
	}
	c.qp, err = c.device.NewQP(c.cq, verbs.QPCaps{SendDepth: 1, RecvDepth: 1}, 0)
	if err != nil {
		return err
	}
	if err := c.move(verbs.StateInit)(); err != nil {
		return err
	}
	return c.qp.Post([]verbs.Recv{{Addr: c.addr, Len: 64, LKey: c.lkey}}, nil, nil)
}

func (c *cmConn) move(state verbs.QPState) func() error {
	return func() error {
		attr, mask, err := c.id.QPAttr(state)
		if err != nil || mask == 0 {
			return err
		}
		attr.State = state
		return c.qp.Modify(&attr, mask)
	}
}

func (c *cmConn) param() verbs.ConnParam {
	return verbs.ConnParam{QPNum: c.qp.Num(), ReadsIn: 1, ReadsOut: 1, RetryCount: 6}
}

func (c *cmConn) send() error {
	return c.qp.Post(nil, []verbs.Send{{Op: verbs.OpSend, Addr: c.addr, Len: 64, LKey: c.lkey}}, nil)
}

func (c *cmConn) receive() error {
	var done [1]verbs.Completion
	_, err := c.cq.Wait(done[:])
	if err == nil && (done[0].Status != verbs.Success || done[0].Len != 64) {
		err = fmt.Errorf("a receive completed as %+v", done[0])
	}
	return err
}

func (c *cmConn) destroy() error { return rig.InTurn(c.qp.Close, c.cq.Close, c.id.Close) }
