package simdev

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

// InfiniBand and RoCE carry this much private data. iWARP is held to it too.
const (
	connectDataLen = 56
	acceptDataLen  = 196
)

// InfiniBand's reject codes.
const (
	rejectNoListener = 8
	rejectByPeer     = 28
)

const ackTimeout = 17

// QPAttr follows the kernel in what is easy to miss. Before Connect, INIT allows
// no remote access. Read depths and rnr_retry are what the peer sent, which may
// be more than this device can do.
func (i *id) QPAttr(state verbs.QPState) (verbs.QPAttr, verbs.QPMask, error) {
	i.f.mu.Lock()
	defer i.f.unlock()
	states := []idState{responded, requested, accepted, connected}
	if i.a != nil && (state == verbs.StateInit || i.a.IWARP) {
		states = append(states, bound, addrResolved, routeResolved, connecting)
	}
	if err := i.begin(callQPAttr, syscall.EINVAL, states...); err != nil {
		return verbs.QPAttr{}, 0, err
	}
	attr := verbs.QPAttr{State: state, Port: onlyPort}
	if i.state >= connecting {
		attr.Access = verbs.RemoteWrite
		if i.a.IWARP || i.theirs.ReadsIn > 0 {
			attr.Access |= verbs.RemoteRead
		}
	}
	switch {
	case state < verbs.StateInit || state > verbs.StateRTS:
		return verbs.QPAttr{}, 0, i.misuse(i, syscall.EINVAL, fmt.Sprintf("QPAttr for state %d", state))
	case i.a.IWARP && state == verbs.StateRTS:
		return verbs.QPAttr{State: state}, 0, nil
	case i.a.IWARP:
		return attr, verbs.MaskState | verbs.MaskAccess | verbs.MaskPort, nil
	case state == verbs.StateInit:
		return attr, verbs.MaskState | initMask, nil
	case state == verbs.StateRTR:
		return verbs.QPAttr{
			State: state, Path: i.path(), MTU: i.mtu, DestQP: i.theirs.QPNum,
			RecvPSN: i.peer.psn(), MaxReadsIn: i.theirs.ReadsIn,
		}, verbs.MaskState | rtrMask, nil
	}
	retries := i.mine.RetryCount
	if i.listener != nil {
		retries = i.theirs.RetryCount
	}
	return verbs.QPAttr{
		State: state, SendPSN: i.psn(), Timeout: ackTimeout, MaxReadsOut: i.theirs.ReadsOut,
		RetryCount: min(retries, 7), RNRRetry: min(i.theirs.RNRRetry, 7),
	}, verbs.MaskState | rtsMask, nil
}

func (i *id) psn() uint32 { return i.tag * 7919 & psnMask }

func (i *id) path() verbs.Path {
	path := verbs.Path{Port: onlyPort, TrafficClass: i.class, HopLimit: 64}
	if i.a.InfiniBand {
		path.DLID, path.Global, path.DGID = i.peer.a.lid, i.a.GRHRequired || i.peer.a.GRHRequired, i.peer.a.gids[0].GID
		return path
	}
	source := verbs.GIDEntry{GID: i.local.Addr().As16(), Type: verbs.GIDRoCEv2}
	path.Global, path.DGID = true, i.remote.Addr().As16()
	path.SGIDIndex = uint8(slices.Index(i.a.gids[:], source))
	return path
}

// offer takes this side's parameters, and returns them as the peer will see them.
func (i *id) offer(p verbs.ConnParam, dataLen int) (verbs.ConnParam, error) {
	a, q := i.a, i.a.qps[p.QPNum]
	problem := a.checkReads(p.ReadsIn, p.ReadsOut)
	switch {
	case len(p.PrivateData) > dataLen:
		problem = fmt.Sprintf("%d bytes of private data exceed %d", len(p.PrivateData), dataLen)
	case q == nil:
		problem = fmt.Sprintf("%s has no queue pair %d", a.name, p.QPNum)
	case q.dead() || q.d.removed:
		return p, syscall.EINVAL
	case a.IWARP && (q.id != nil || q.attr.State == verbs.StateRTS):
		problem = "the queue pair is already connected"
	case a.IWARP && min(p.ReadsIn, p.ReadsOut) == 0:
		problem = "iWARP needs read depths of 1 or more"
	case !a.IWARP && i.state == requested && q.attr.State < verbs.StateRTR:
		problem = "Accept before RTR"
	}
	if problem != "" {
		return p, i.misuse(i, syscall.EINVAL, problem)
	}
	data := bytes.Clone(p.PrivateData)
	p.PrivateData = nil
	i.qp, i.mine = q, p
	if a.IWARP {
		q.id = i
		return verbs.ConnParam{PrivateData: data, ReadsIn: p.ReadsOut, ReadsOut: p.ReadsIn}, nil
	}
	p.PrivateData = append(data, make([]byte, dataLen-len(data))...)
	p.ReadsIn, p.ReadsOut = p.ReadsOut, p.ReadsIn
	return p, nil
}

// keepPeerParam stores the peer's parameters, without the private data, which belongs
// to the event's receiver.
func (i *id) keepPeerParam(p verbs.ConnParam) {
	p.PrivateData = nil
	i.theirs = p
}

func (i *id) Connect(_ context.Context, p verbs.ConnParam) error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callConnect, syscall.ENOMEM, routeResolved); err != nil {
		return err
	}
	seen, err := i.offer(p, connectDataLen)
	if err != nil {
		return err
	}
	i.state = connecting
	lost := takeOne(&i.cm.host.faults.requestsToLose)
	if !lost {
		i.transmit(func() { i.requestArrives(seen) })
	}
	return nil
}

// requestArrives runs at the host that dialler i has called.
func (i *id) requestArrives(p verbs.ConnParam) {
	if i.ended || i.removed {
		return
	}
	a := i.f.byAddr[i.remote.Addr()]
	if !a.up() || !i.a.up() || !a.speaks(i.a) {
		i.end(verbs.CMEvent{Type: verbs.CMUnreachable, Status: -int(syscall.ETIMEDOUT)})
		return
	}
	l := i.findListener(a.host)
	if l == nil || a.IWARP && l.room <= 0 { // Other transports retry until the backlog has room.
		i.transmit(func() { i.end(i.rejection(rejectNoListener)) })
		return
	}
	l.room--
	n := l.cm.newID()
	n.attach(a)
	n.state, n.listener, n.local, n.remote = requested, l, i.remote, i.local
	n.mtu, n.class = i.mtu, i.class
	if a.IWARP {
		n.class = cmp.Or(l.tos, i.class)
	}
	n.keepPeerParam(p)
	n.peer, i.peer = i, n
	l.cm.add(verbs.CMEvent{Type: verbs.CMConnectRequest, Tag: l.Tag(), NewID: n, Param: p}, n)
}

func (i *id) findListener(h *Host) *id {
	for _, l := range h.ports[i.remote.Port()] {
		if l.state == listening && !l.removed && (l.local == i.remote && l.a == i.f.byAddr[i.remote.Addr()] || covers(l.local.Addr(), i.remote.Addr())) {
			return l
		}
	}
	return nil
}

func (i *id) Accept(p verbs.ConnParam) error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callAccept, syscall.ENOMEM, requested); err != nil {
		return err
	}
	seen, err := i.offer(p, acceptDataLen)
	if err != nil {
		return err
	}
	i.state = accepted
	if i.a.IWARP {
		i.startIWARP(verbs.ConnParam{})
	}
	lost := takeOne(&i.a.cable.repliesToLose)
	if !lost {
		i.transmit(func() { i.peer.responseArrives(seen) })
	}
	return nil
}

func (i *id) responseArrives(p verbs.ConnParam) {
	if i.ended || i.removed {
		return
	}
	i.keepPeerParam(p)
	if i.a.IWARP {
		if other := i.peer.qp; other.id == i.peer { // Otherwise it has gone since Accept.
			i.qp.peer, other.peer = other, i.qp
		}
		i.startIWARP(p)
		return
	}
	i.state = responded
	i.report(verbs.CMEvent{Type: verbs.CMConnectResponse, Param: p})
}

// startIWARP does for the queue pair what other transports leave to Modify.
func (i *id) startIWARP(p verbs.ConnParam) {
	attr := &i.qp.attr
	attr.State, attr.Access = verbs.StateRTS, verbs.RemoteWrite|verbs.RemoteRead
	attr.MaxReadsIn, attr.MaxReadsOut = i.mine.ReadsIn, i.mine.ReadsOut
	attr.MTU, attr.Path.TrafficClass = i.a.MTU, i.class
	i.qp.waitsForDialler = i.listener != nil
	i.state = connected
	i.report(verbs.CMEvent{Type: verbs.CMEstablished, Param: p})
}

func (i *id) Establish() error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callEstablish, syscall.EINVAL, responded); err != nil {
		return err
	}
	if i.qp.attr.State < verbs.StateRTS {
		return i.misuse(i, syscall.EINVAL, "Establish before RTS")
	}
	i.state = connected
	i.transmit(func() {
		if p := i.peer; !p.ended && !p.removed {
			p.state = connected
			p.report(verbs.CMEvent{Type: verbs.CMEstablished})
		}
	})
	return nil
}

func (i *id) Reject() error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callReject, syscall.EINVAL, requested, responded); err != nil {
		return err
	}
	i.hangUp()
	return nil
}

// BlocksUntilAnswered is false, since a simulated request can always be withdrawn.
func (i *id) BlocksUntilAnswered() bool { return false }

// Disconnect leaves this side's queue pair as it is.
func (i *id) Disconnect() error {
	i.f.mu.Lock()
	defer i.f.unlock()
	if err := i.begin(callDisconnect, syscall.EINVAL); err != nil {
		return err
	}
	if i.state != connected && i.state != accepted {
		return syscall.EINVAL
	}
	wasLive := i.hangUp()
	if wasLive {
		i.transmit(func() { i.report(verbs.CMEvent{Type: verbs.CMDisconnected}) })
	}
	return nil
}

// hangUp ends i's connection and tells the peer. It reports whether there was one.
func (i *id) hangUp() bool {
	if i.ended || i.state < connecting {
		return false
	}
	i.ended = true
	i.transmit(func() {
		if i.peer != nil {
			i.peer.end(i.peer.endEvent())
		}
	})
	return true
}

// lostQP ends an iWARP connection whose queue pair has failed or gone.
func (i *id) lostQP() {
	wasLive := i.hangUp()
	if wasLive && !i.removed {
		i.report(i.endEvent())
	}
}

// end ends i's connection from outside.
func (i *id) end(why verbs.CMEvent) {
	if !i.ended && !i.removed {
		i.report(why)
	}
	i.ended = true
	i.failQP()
}

// failQP flushes an iWARP queue pair, which cannot outlive its connection.
func (i *id) failQP() {
	if i.qp != nil && i.qp.id == i {
		i.qp.fail()
	}
}

// endEvent returns the event that tells i's owner that the peer has hung up.
func (i *id) endEvent() verbs.CMEvent {
	if i.state == connected {
		return verbs.CMEvent{Type: verbs.CMDisconnected}
	}
	return i.rejection(rejectByPeer)
}

func (i *id) rejection(code int) verbs.CMEvent {
	if i.a.IWARP {
		code = -int(syscall.ECONNREFUSED)
	}
	return verbs.CMEvent{Type: verbs.CMRejected, Status: code}
}
