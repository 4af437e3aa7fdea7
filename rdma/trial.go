package rdma

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"syscall"
	"time"

	"github.com/verbline/verbline/internal/card"
	"github.com/verbline/verbline/internal/verbs"
)

// A trial's packets never leave the device. These bound the wait on one that cannot
// send to itself: three tries of 17 ms, and trialWithin if it does not even say so.
const (
	trialAckTimeout = 12
	trialRetries    = 2
	trialWithin     = 200 * time.Millisecond
)

// The numbers of a trial's requests.
const (
	trialRecv = iota
	trialBind
	trialSend
)

// tryFeatures tries what the device claims, since some providers claim what they do
// not have. The proof cannot do that: a failure ends the queue pair, and a peer
// expects exactly one long SEND. So each trial has a queue pair that is connected to
// itself. Where that cannot be made, as on iWARP, the claim stands until it fails.
//
// The caller has the probe's turn.
func (d *device) tryFeatures() {
	probe := d.probe
	if time.Now().Before(probe.trialsDue) {
		return
	}
	probe.trialsDue = time.Now().Add(probeFor)
	if d.hasWindows() && !probe.windowsProved {
		probe.windowsProved = d.tryWindow()
	}
	if d.usableInline(probe.shape.granted.Inline) > 0 && !probe.inlineProved.Load() {
		probe.inlineProved.Store(d.onLoop((*loop).tryInline))
	}
}

// newWindow allocates a memory window. A device that turns out to have none gives
// neither a window nor an error.
func (d *device) newWindow() (verbs.Window, error) {
	const op = "allocate a memory window"
	mw, err := d.raw.NewWindow()
	switch {
	case err == nil:
		return mw, nil
	case isUnsupported(err):
		d.giveUp(card.Windows, op, err)
		return nil, nil
	}
	return nil, opError(op, d.name, err)
}

// isUnsupported tells a call that the provider or the kernel lacks from one that
// may work later.
func isUnsupported(err error) bool {
	return errors.Is(err, errors.ErrUnsupported) || errors.Is(err, syscall.EINVAL) ||
		errors.Is(err, syscall.EPROTONOSUPPORT) || errors.Is(err, verbs.ErrNoErrno)
}

// tryWindow reports whether a window could be allocated and bound.
func (d *device) tryWindow() bool {
	mw, _ := d.newWindow() // After a passing failure, the first use decides.
	if mw == nil {
		return false
	}
	// A window that has been bound must go before its region and its queue pair.
	closeWindow := func() {
		if mw != nil {
			_ = mw.Close() // It fails only on a removed device.
			mw = nil
		}
	}
	defer closeWindow()
	return d.onLoop(func(l *loop) bool {
		defer closeWindow()
		return l.tryBind(mw)
	})
}

// suspectInline is told of each failed request. A provider that ignores the inline flag
// takes the bytes for registered ones, and the device refuses their key.
func (q *QueuePair) suspectInline(c Completion) {
	if c.Status == verbs.LocalProtectionError && q.caps.Inline > 0 && !q.dev.probe.inlineProved.Load() {
		q.dev.giveUp(card.Inline, "send inline", fmt.Errorf("status %d, which suggests that the device ignores the flag", c.Status))
	}
}

// A loop is a queue pair that is connected to itself, with a receive posted.
type loop struct {
	queues
	page region
}

// onLoop runs a trial, and returns its result. Without a loop that is false.
func (d *device) onLoop(trial func(*loop) bool) bool {
	attr, ok := d.loopAttr()
	if !ok {
		return false
	}
	b, shape := &d.host.budget, d.probe.shape
	access := verbs.LocalWrite
	if d.hasWindows() {
		access |= verbs.WindowBind
	}
	if b.charge(shape.ringBytes) != nil {
		return false
	}
	defer b.refund(shape.ringBytes)
	b.mu.Lock()
	page, err := b.newRegion(d, FloorSize, FloorSize, access, floors)
	b.mu.Unlock()
	if err != nil {
		return false
	}
	defer page.close()

	l := &loop{page: page}
	l.queues, _, err = d.makeQueues(shape.asked, 0)
	if err != nil {
		return false
	}
	defer l.closeQueues()
	return l.connect(attr) == nil && trial(l)
}

// loopAttr returns the attributes that lead from an active port back to it.
func (d *device) loopAttr() (verbs.QPAttr, bool) {
	for num := uint8(1); !d.attr.IWARP && num != 0 && num <= d.attr.Ports; num++ {
		port, err := d.raw.Port(num)
		if err != nil || port.State != verbs.PortActive {
			continue
		}
		path := verbs.Path{Port: num, DLID: port.LID, Global: port.Ethernet || port.GRHRequired, HopLimit: 1}
		if path.Global {
			path.SGIDIndex, path.DGID = d.ownGID(num, port)
		}
		return verbs.QPAttr{
			Port: num, Path: path, MTU: min(port.MTU, 1024), Access: remoteAccess, MaxReadsIn: 1, MaxReadsOut: 1,
			Timeout: trialAckTimeout, RetryCount: trialRetries,
		}, true
	}
	return verbs.QPAttr{}, false
}

// ownGID prefers a RoCE v2 entry that is not link-local. Failing that it takes the first.
func (d *device) ownGID(num uint8, port verbs.PortAttr) (index uint8, gid [16]byte) {
	for i := range min(port.GIDs, 256) {
		entry, err := d.raw.GID(num, i)
		switch {
		case err != nil:
		case !port.Ethernet, entry.Type == verbs.GIDRoCEv2 && !netip.AddrFrom16(entry.GID).IsLinkLocalUnicast():
			return uint8(i), entry.GID
		case gid == [16]byte{}:
			index, gid = uint8(i), entry.GID
		}
	}
	return index, gid
}

func (l *loop) connect(attr verbs.QPAttr) error {
	attr.DestQP = l.qp.Num()
	for i, mask := range []verbs.QPMask{
		verbs.MaskPort | verbs.MaskPKeyIndex | verbs.MaskAccess,
		verbs.MaskPath | verbs.MaskMTU | verbs.MaskDestQP | verbs.MaskRecvPSN | verbs.MaskMaxReadsIn | verbs.MaskMinRNRTimer,
		verbs.MaskSendPSN | verbs.MaskMaxReadsOut | verbs.MaskTimeout | verbs.MaskRetryCount | verbs.MaskRNRRetry,
	} {
		attr.State = verbs.StateInit + verbs.QPState(i)
		if err := l.qp.Modify(&attr, mask|verbs.MaskState); err != nil {
			return err
		}
	}
	return l.qp.Post([]Recv{{ID: trialRecv, Addr: addressOf(l.page.mem), Len: FloorSize, LKey: l.page.raw.LKey()}}, nil, nil)
}

// tryInline reports whether the longest inline send arrived as it was posted.
func (l *loop) tryInline() bool {
	const op = "send inline"
	want := bytes.Repeat([]byte{0xa5}, l.caps.Inline)
	source := bytes.Clone(want)
	err := l.qp.Post(nil, []Send{{ID: trialSend, Op: OpSend, Flags: Inline | Signalled, Len: uint32(len(want))}}, source)
	if err != nil {
		if l.postEmpty() == nil { // So it was the inline data that was refused.
			l.page.dev.giveUp(card.Inline, op, err)
		}
		return false
	}
	clear(source) // A device that reads it only now sends the wrong bytes.
	failed, ended := l.await()
	switch {
	case !ended:
	case failed.Status == verbs.Success && bytes.HasPrefix(l.page.mem, want):
		return true
	case failed.Status == verbs.Success:
		l.page.dev.giveUp(card.Inline, op, errors.New("other bytes arrived than were sent"))
	case failed.ID == trialSend && isLocalFailure(failed.Status):
		l.page.dev.giveUp(card.Inline, op, fmt.Errorf("the device failed the request with status %d", failed.Status))
	}
	return false
}

// tryBind reports whether mw could be bound.
func (l *loop) tryBind(mw verbs.Window) bool {
	const op = "bind a memory window"
	if _, err := l.qp.Bind(trialBind, mw, l.page.raw, l.page.mem, verbs.RemoteWrite); err != nil {
		if isUnsupported(err) {
			l.page.dev.giveUp(card.Windows, op, err)
		}
		return false
	}
	var failed Completion
	ended := l.postEmpty() == nil // A bind is not signalled.
	if ended {
		failed, ended = l.await()
	}
	if !ended {
		// The bind may still be queued, and its window is about to be closed.
		_ = l.qp.Modify(&verbs.QPAttr{State: verbs.StateError}, verbs.MaskState)
	}
	if ended && failed.ID == trialBind && isLocalFailure(failed.Status) {
		l.page.dev.giveUp(card.Windows, op, fmt.Errorf("the device failed the request with status %d", failed.Status))
	}
	return ended && failed.Status == verbs.Success
}

func (l *loop) postEmpty() error {
	return l.qp.Post(nil, []Send{{ID: trialSend, Op: OpSend, Flags: Signalled}}, nil)
}

// await waits for the send and its receive, and returns the first failure other than
// a flush. It reports whether the trial came to either end.
func (l *loop) await() (failed Completion, ended bool) {
	interrupted := make(chan struct{})
	timer := time.AfterFunc(trialWithin, func() {
		l.cq.Interrupt()
		close(interrupted)
	})
	defer func() {
		if !timer.Stop() {
			<-interrupted
		}
	}()
	done := make([]Completion, 1)
	for succeeded := 0; succeeded < 2; {
		n, err := l.cq.Wait(done)
		switch {
		case err != nil || n == 0:
			return Completion{}, false
		case done[0].Status == verbs.Success:
			succeeded++
		case done[0].Status != verbs.Flushed:
			return done[0], true
		}
	}
	return Completion{}, true
}

// isLocalFailure reports whether the device found fault with a request itself, so
// that neither the path nor the receiver is to blame.
func isLocalFailure(s verbs.Status) bool {
	return s == verbs.LocalLengthError || s == verbs.LocalOperationError || s == verbs.LocalProtectionError || s == verbs.WindowBindError
}
