package rdma

import (
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/verbline/verbline/internal/hint"
	"github.com/verbline/verbline/internal/size"
	"github.com/verbline/verbline/internal/verbs"
)

// These are the causes that [errors.Is] finds in this package's errors.
var (
	// ErrNoLibrary means that libibverbs or librdmacm could not be loaded, or that
	// the program was built without cgo or for a system other than Linux.
	ErrNoLibrary = errors.New("the RDMA libraries are not available")

	// ErrNoDevice means that the host has no RDMA device, or none that was selected.
	ErrNoDevice = errors.New("no RDMA device")

	// ErrNoRC means that the device cannot make RC queue pairs, as on AWS EFA.
	ErrNoRC = errors.New("the device has no reliable connections (RC)")

	// ErrPortDown means that the port's link is down, or has no subnet manager.
	ErrPortDown = errors.New("the RDMA port is not active")

	// ErrNoAddress means that a listener found no IP address to bind on its ports.
	ErrNoAddress = errors.New("no IP address is on an RDMA device")

	// ErrNoRoute means that none of the selected ports leads to the peer's address.
	ErrNoRoute = errors.New("no RDMA route to the peer")

	// ErrUnreachable means that there is a route, but no answer came over it.
	ErrUnreachable = errors.New("the peer did not answer over RDMA")

	// ErrRejected means that the peer's host answered a request with a refusal.
	ErrRejected = errors.New("the peer's host refused the RDMA connection")

	// ErrDisconnected means that the peer disconnected its queue pair.
	ErrDisconnected = errors.New("the peer ended the RDMA connection")

	// ErrDeviceRemoved means that the device was removed, or raised a fatal event.
	ErrDeviceRemoved = errors.New("the RDMA device was removed or failed")
)

const (
	doctorHint = `run "verbline doctor"`
	lockHint   = "raise it with ulimit -l, LimitMEMLOCK= in systemd or --ulimit memlock= in Docker"
)

// pathHint is for a step that knows no port. A queue pair puts its own in its place.
var pathHint = pathHintFor("")

func pathHintFor(protocol string) string { return hint.DeadPath(protocol) + "; " + hint.AskDoctor }

// withPathHint returns err with advice in the place of pathHint, if it has that.
func withPathHint(err error, advice string) error {
	op, bare := err.(*OpError) //nolint:errorlint // Only a bare one can be replaced.
	if !bare || op.Hint != pathHint {
		return err
	}
	fitted := *op
	fitted.Hint = advice
	return &fitted
}

// An OpError is a step that a device or the connection manager could not take.
type OpError struct {
	Op     string // Op is the step, such as "move the queue pair to RTR".
	Device string // Device is the device's name, or empty if none was involved yet.
	Err    error  // Err is the cause: an errno, or one of this package's errors.
	Hint   string // Hint says what to try next.
}

// Error gives the step, the device, the cause and the hint.
func (e *OpError) Error() string {
	if e == nil {
		return "<nil>"
	}
	text := "rdma: " + e.Op
	if e.Device != "" {
		text += " on " + e.Device
	}
	return fmt.Sprintf("%s: %v (%s)", text, e.Err, e.Hint)
}

// Unwrap returns the cause.
func (e *OpError) Unwrap() error { return notNil(e).Err }

// opError returns nil for a nil err.
func opError(op, device string, err error) error {
	if err == nil {
		return nil
	}
	return &OpError{Op: op, Device: device, Err: err, Hint: hintFor(err, doctorHint)}
}

// hintFor returns the hint for a lack of descriptors or memory, which can fail any
// step, and usual for any other error.
func hintFor(err error, usual string) string {
	switch {
	case errors.Is(err, syscall.EMFILE):
		return "RDMA takes a few descriptors for each device, and one more for each connection than TCP; raise ulimit -n"
	case errors.Is(err, syscall.ENFILE):
		return "the whole host is out of open files; raise the sysctl fs.file-max"
	case errors.Is(err, syscall.EAGAIN):
		return "this is how the kernel refuses at a limit of the rdma cgroup; in rdma.max, allow an hca_handle of 2 for each process, and raise hca_object"
	case errors.Is(err, syscall.ENOMEM):
		return "the process, the host or the device is short of memory; see the kernel's log"
	}
	return usual
}

func lacksDescriptors(err error) bool {
	return errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

// libraryError explains why the driver, or its connection manager, did not load.
func libraryError(err error) error {
	switch {
	case errors.Is(err, verbs.ErrNoDeviceFile):
		return opError("list devices", "", ErrNoDevice)
	case verbs.IsShortage(err):
		return opError("load", "", err)
	}
	advice := "install libibverbs1, librdmacm1 and ibverbs-providers, or rdma-core"
	if errors.Is(err, errors.ErrUnsupported) {
		advice = "RDMA needs Linux and a build with CGO_ENABLED=1"
	}
	if errors.Is(err, verbs.ErrStatic) {
		advice = "build without -static in -extldflags"
	}
	return &OpError{Op: "load", Err: fmt.Errorf("%w: %w", ErrNoLibrary, err), Hint: advice}
}

// A MemoryError says that memory could not be pinned. Sizes are in bytes.
type MemoryError struct {
	Need      int64 // Need is how much more was asked for.
	Pinned    int64 // Pinned is how much was pinned already.
	Budget    int64 // Budget is the most that may be pinned.
	LockLimit int64 // LockLimit is the locked-memory limit, or -1 if there is none.
	Err       error // Err is the kernel's refusal, or nil if the budget refused first.

	advice string // It says what set the budget, and how to raise it.
}

// Error gives the sizes, and says which limit to raise.
func (e *MemoryError) Error() string {
	if e == nil {
		return "<nil>"
	}
	var text strings.Builder
	fmt.Fprintf(&text, "rdma: cannot pin %s more, with %s pinned of a budget of %s",
		size.Format(e.Need), size.Format(e.Pinned), size.Format(e.Budget))
	if e.Err != nil {
		fmt.Fprintf(&text, ": %v", e.Err)
	}
	fmt.Fprintf(&text, " (%s)", e.advice)
	return text.String()
}

// Unwrap returns the kernel's refusal, if any.
func (e *MemoryError) Unwrap() error { return notNil(e).Err }

// A CompletionError says that a work request failed, which ends its queue pair.
type CompletionError struct {
	Device string // Device is the device's name.
	Status int    // Status is the completion's ibv_wc_status.
	Vendor int    // Vendor is the device's own code for the failure.

	protocol string
}

// Error gives both codes, and what the status usually means.
func (e *CompletionError) Error() string {
	if e == nil {
		return "<nil>"
	}
	meaning, known := meanings[verbs.Status(e.Status)]
	if !known {
		meaning = "the device reported an error that reliable connections should not see; see the kernel's log"
	}
	switch verbs.Status(e.Status) {
	case verbs.RetryExceeded:
		meaning += "; it may have died, or " + hint.DeadPath(e.protocol)
	case verbs.LocalLengthError, verbs.RemoteInvalidRequest:
		meaning += "; " + hint.BadLength(e.protocol)
	default:
	}
	return fmt.Sprintf("rdma: request failed on %s with status %d, vendor code %#x: %s", e.Device, e.Status, e.Vendor, meaning)
}

// Flushed reports whether the request failed only because its queue pair had
// already ended.
func (e *CompletionError) Flushed() bool { return notNil(e).Status == int(verbs.Flushed) }

const reportHint = "this is probably a bug in verbline or the driver; please report it"

var meanings = map[verbs.Status]string{
	verbs.LocalLengthError:     "a message did not fit",
	verbs.LocalOperationError:  "the device rejected the request; " + reportHint,
	verbs.LocalProtectionError: "a local buffer was not usable; " + reportHint,
	verbs.Flushed:              "the connection had already ended; see the peer's log",
	verbs.WindowBindError:      "a memory window could not be bound; " + reportHint,
	verbs.BadResponse:          "the peer's reply made no sense; check both devices' firmware",
	verbs.LocalAccessError:     "an incoming write was refused; see the peer's log",
	verbs.RemoteInvalidRequest: "the peer refused the request",
	verbs.RemoteAccessError:    "the peer's memory was not accessible; see the peer's log",
	verbs.RemoteOperationError: "the peer's device failed to take the request; see the peer's log",
	verbs.RetryExceeded:        "the peer did not answer",
	verbs.RNRRetryExceeded:     "the peer had no receive posted; " + reportHint,
	verbs.FatalError:           "the device failed; see the kernel's log",
	verbs.ResponseTimeout:      "the peer's reply did not come in time; check the link",
	verbs.GeneralError:         "the transport failed; look up the vendor code and see the kernel's log",
}
