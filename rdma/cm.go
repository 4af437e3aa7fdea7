package rdma

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"syscall"

	"github.com/verbline/verbline/internal/verbs"
)

// A manager hands the events of one rdma_cm channel to its ids.
type manager struct {
	host *Host
	cm   verbs.CM

	closing sync.Once

	mu   sync.Mutex
	ids  map[uint64]*cmID
	busy int // It counts the ids that are being made or destroyed.
	err  error
}

// A cmID is an rdma_cm id, and the events that are waiting for its owner.
type cmID struct {
	m      *manager
	raw    verbs.CMID
	events chan verbs.CMEvent

	answered chan struct{} // It is closed by the first event that can answer a Connect or an Accept.
	answer   func()

	// m.mu guards these.
	device    string
	onEnd     func(error)
	onRequest func(*cmID, verbs.ConnParam)
	onMove    func() // It is called when the id's address may have gone to another device.
	ended     error

	requested bool // The id came with a peer's request. It is set before the id is shared.
}

// manager returns the Host's manager, opening it if need be. The caller holds h.mu.
func (h *Host) manager() (*manager, error) {
	if h.cm != nil && h.cm.working() {
		return h.cm, nil
	}
	driver, err := h.load()
	if err != nil {
		return nil, libraryError(err)
	}
	cm, err := driver.OpenCM()
	switch {
	case errors.As(err, new(*verbs.LoadError)):
		return nil, libraryError(err)
	case errors.Is(err, fs.ErrPermission):
		return nil, &OpError{Op: "open rdma_cm", Err: err, Hint: cmFileHint}
	case err != nil:
		return nil, &OpError{Op: "open rdma_cm", Err: err, Hint: hintFor(err, "/dev/infiniband/rdma_cm needs the kernel module rdma_ucm; "+doctorHint)}
	}
	h.cm = &manager{host: h, cm: cm, ids: map[uint64]*cmID{}}
	go h.cm.dispatch()
	return h.cm, nil
}

func (m *manager) working() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.err == nil
}

// closeIfIdle closes a manager that has no ids, and reports whether it is closed.
func (m *manager) closeIfIdle() bool {
	m.mu.Lock()
	idle := len(m.ids) == 0 && m.busy == 0
	if idle {
		m.ids, m.err = nil, verbs.ErrClosed
	}
	m.mu.Unlock()
	if idle {
		m.closing.Do(func() { _ = m.cm.Close() }) // A second caller waits, so that Trim leaves nothing open.
	}
	return idle
}

func (h *Host) newID() (*cmID, error) {
	h.mu.Lock()
	m, err := h.manager()
	if err == nil {
		err = m.enter()
	}
	h.mu.Unlock()
	if err != nil {
		return nil, err
	}
	defer m.leave()
	raw, err := m.cm.NewID()
	if err != nil {
		return nil, channelError("create an rdma_cm id", err)
	}
	return m.adopt(raw), nil
}

const cmFileHint = "this user needs to read and write /dev/infiniband/rdma_cm"

// channelError explains the failure of a call that may have had to open rdma_cm again.
func channelError(op string, err error) error {
	// When it may not open the file, librdmacm tries another name, and reports that one's error.
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, fs.ErrNotExist) {
		return &OpError{Op: op, Err: err, Hint: "the process has changed its user, and " + cmFileHint}
	}
	return opError(op, "", err)
}

// isLimit reports whether err is a shortage, or the refusal of an rdma cgroup. Neither
// says anything about routes or peers.
func isLimit(err error) bool { return verbs.IsShortage(err) || errors.Is(err, syscall.EAGAIN) }

// enter keeps the channel open until leave.
func (m *manager) enter() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.err == nil {
		m.busy++
	}
	return m.err
}

func (m *manager) leave() {
	m.mu.Lock()
	m.busy--
	idle, broken := m.busy == 0 && len(m.ids) == 0, m.err != nil
	m.mu.Unlock()
	switch {
	case idle && broken:
		m.closeIfIdle() // The Host may have replaced it already.
	case idle:
		m.host.scheduleTidy()
	}
}

func (m *manager) adopt(raw verbs.CMID) *cmID {
	// Its owner awaits one event at a time, and an end may follow that.
	id := &cmID{m: m, raw: raw, events: make(chan verbs.CMEvent, 2), answered: make(chan struct{})}
	id.answer = sync.OnceFunc(func() { close(id.answered) })
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ids[raw.Tag()] = id
	return id
}

func (id *cmID) close() {
	m := id.m
	m.mu.Lock()
	delete(m.ids, id.raw.Tag())
	m.busy++
	m.mu.Unlock()
	_ = id.raw.Close() // It fails only on a removed device.
	m.leave()
}

func (m *manager) dispatch() {
	for {
		event, err := m.cm.NextEvent()
		switch {
		case errors.Is(err, verbs.ErrClosed):
			return
		case err != nil:
			m.failAll(opError("read an rdma_cm event", "", err))
			return
		case event.Type == verbs.CMConnectRequest:
			m.request(event)
		default:
			m.deliver(event)
		}
	}
}

// failAll ends every id, since the channel will deliver no more events.
func (m *manager) failAll(err error) {
	m.mu.Lock()
	m.err = cmp.Or(m.err, err)
	ids := slices.Collect(maps.Values(m.ids))
	m.mu.Unlock()
	m.closeIfIdle() // Otherwise the last id to close does so.
	for _, id := range ids {
		id.queue(verbs.CMEvent{Type: verbs.CMConnectError, Status: -int(syscall.EIO)})
		id.end(err)
	}
}

func (m *manager) request(event verbs.CMEvent) {
	if m.enter() != nil {
		_ = event.NewID.Close()
		return
	}
	defer m.leave()
	id := m.adopt(event.NewID)
	id.requested = true
	m.mu.Lock()
	var handle func(*cmID, verbs.ConnParam)
	if listener := m.ids[event.Tag]; listener != nil {
		handle = listener.onRequest
	}
	m.mu.Unlock()
	if handle == nil {
		id.reject()
		return
	}
	handle(id, event.Param)
}

func (id *cmID) reject() {
	_ = id.raw.Reject() // Closing refuses the request too.
	id.close()
}

func (m *manager) deliver(event verbs.CMEvent) {
	m.mu.Lock()
	id := m.ids[event.Tag]
	var device string
	var moved func()
	if id != nil {
		device, moved = id.device, id.onMove
	}
	m.mu.Unlock()
	// A bond that fails over changes the address's port. A listener must follow it. If
	// it breaks a connection's path, a completion will say so.
	if event.Type == verbs.CMAddrChange && moved != nil {
		moved()
	}
	if id == nil || event.Type == verbs.CMTimewaitExit || event.Type == verbs.CMAddrChange {
		return
	}
	id.queue(event)
	switch event.Type {
	case verbs.CMDeviceRemoval:
		m.host.removed(device)
		fallthrough
	case verbs.CMDisconnected, verbs.CMRejected, verbs.CMUnreachable, verbs.CMConnectError:
		id.end(id.eventError("stay connected", device, event))
	}
}

func (id *cmID) queue(event verbs.CMEvent) {
	if event.Type != verbs.CMAddrResolved && event.Type != verbs.CMRouteResolved {
		id.answer()
	}
	select {
	case id.events <- event:
	default: // Nobody is waiting.
	}
}

func (id *cmID) end(err error) {
	id.m.mu.Lock()
	first, notify := id.ended == nil, id.onEnd
	if first {
		id.ended = err
	}
	id.m.mu.Unlock()
	if first && notify != nil {
		notify(err)
	}
}

// attach records the id's device, and the function to call when the id ends. It
// fails if the id has already ended.
func (id *cmID) attach(device string, onEnd func(error)) error {
	id.m.mu.Lock()
	defer id.m.mu.Unlock()
	id.device, id.onEnd = device, onEnd
	return id.ended
}

// await waits for the event that ends a step, which must be one of want. If the call
// that started the step failed, startErr is its error, and await returns at once.
func (id *cmID) await(ctx context.Context, op string, startErr error, want ...verbs.CMEventType) (verbs.CMEvent, error) {
	id.m.mu.Lock()
	device := id.device
	id.m.mu.Unlock()
	if startErr != nil {
		return verbs.CMEvent{}, stepError(op, device, startErr)
	}
	select {
	case event := <-id.events:
		if !slices.Contains(want, event.Type) {
			return event, id.eventError(op, device, event)
		}
		return event, nil
	case <-ctx.Done():
		return verbs.CMEvent{}, contextError(ctx, op, device)
	}
}

// stepError explains a call that failed during set-up, and returns nil for a nil err.
// The peer may give up at any moment, and the device is then not to blame.
func stepError(op, device string, err error) error {
	if errors.Is(err, syscall.ECONNRESET) {
		return withdrawnError(op, device)
	}
	return opError(op, device, err)
}

func withdrawnError(op, device string) error {
	return &OpError{Op: op, Device: device, Err: fmt.Errorf("%w: it withdrew during set-up", ErrRejected),
		Hint: "it may have run out of time, if either host is overloaded; see the peer's log"}
}

// contextError returns the error for a step that was cut short by the end of ctx.
func contextError(ctx context.Context, op, device string) error {
	if err := context.Cause(ctx); !errors.Is(err, context.DeadlineExceeded) {
		return err
	}
	return &OpError{Op: op, Device: device, Err: ErrUnreachable, Hint: pathHint}
}

func (id *cmID) eventError(op, device string, event verbs.CMEvent) error {
	if id.requested && event.Type == verbs.CMRejected {
		return withdrawnError("accept", device)
	}
	if errno := syscall.Errno(-event.Status); event.Status < 0 && isLimit(errno) {
		return opError(op, device, errno)
	}
	cause, hint := ErrUnreachable, pathHint
	switch event.Type {
	case verbs.CMAddrError, verbs.CMRouteError:
		cause, hint = ErrNoRoute, routeHint
	case verbs.CMRejected:
		cause, hint = ErrRejected, "see the peer's log"
	case verbs.CMDisconnected:
		cause, hint = ErrDisconnected, "see the peer's log"
	case verbs.CMDeviceRemoval:
		cause, hint = ErrDeviceRemoved, "see the kernel's log"
	}
	switch {
	case event.Status < 0:
		cause = fmt.Errorf("%w: %w", cause, syscall.Errno(-event.Status))
	case event.Status > 0:
		cause = fmt.Errorf("%w: code %d", cause, event.Status)
	}
	return &OpError{Op: op, Device: device, Err: cause, Hint: hint}
}
