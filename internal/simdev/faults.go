package simdev

import (
	"fmt"
	"strings"
	"syscall"
)

// A call is a kind of fallible driver call.
type call uint8

const (
	callDevices call = iota
	callOpen
	callOpenCM
	callAddresses
	callAttr
	callPort
	callGID
	callPKey
	callRegister
	callNewWindow
	callNewCQ
	callNewQP
	callNextEvent
	callPoll
	callWait
	callModifyInit
	callModifyRTR
	callModifyRTS
	callModifyError
	callModifyReset
	callQuery
	callPost
	callBindWindow
	callNewID
	callNextCMEvent
	callSetTOS
	callBindAddr
	callListen
	callResolveAddr
	callResolveRoute
	callQPAttr
	callConnect
	callAccept
	callReject
	callEstablish
	callDisconnect
	numCalls
)

var callNames = [numCalls]string{
	callDevices: "Devices", callOpen: "Open", callOpenCM: "OpenCM", callAddresses: "Addresses",
	callAttr: "Attr", callPort: "Port", callGID: "GID", callPKey: "PKey",
	callRegister: "Register", callNewWindow: "NewWindow", callNewCQ: "NewCQ", callNewQP: "NewQP",
	callNextEvent: "NextEvent Device", callPoll: "Poll", callWait: "Wait",
	callModifyInit: "Modify INIT", callModifyRTR: "Modify RTR", callModifyRTS: "Modify RTS",
	callModifyError: "Modify ERR", callModifyReset: "Modify RESET",
	callQuery: "Query", callPost: "Post", callBindWindow: "Bind Window",
	callNewID: "NewID", callNextCMEvent: "NextEvent CM", callSetTOS: "SetTOS",
	callBindAddr: "Bind Addr", callListen: "Listen",
	callResolveAddr: "ResolveAddr", callResolveRoute: "ResolveRoute", callQPAttr: "QPAttr",
	callConnect: "Connect", callAccept: "Accept", callReject: "Reject",
	callEstablish: "Establish", callDisconnect: "Disconnect",
}

func (c call) String() string { return callNames[c] }

// callsNamed panics on an unknown name, as a misspelt fault would pass a test.
func callsNamed(name string) []call {
	var calls []call
	for c := range numCalls {
		if method, _, _ := strings.Cut(c.String(), " "); name == method || name == c.String() {
			calls = append(calls, c)
		}
	}
	if calls == nil {
		panic(fmt.Sprintf("simdev: no call is named %q", name))
	}
	return calls
}

type faults struct {
	total  int
	counts [numCalls]int
	rules  [numCalls]*rule
	failAt int
	failed string

	beforeDestroy  func()
	rewrite        func(device string, data []byte) []byte
	requestsToLose int
}

type rule struct {
	err   error
	times int
}

// check counts a call and returns the fault that is due, if any. A fault that names
// no error of its own returns usualErrno.
func (s *faults) check(c call, usualErrno syscall.Errno) error {
	s.total++
	s.counts[c]++
	if s.total == s.failAt {
		s.failed = c.String()
		return usualErrno
	}
	r := s.rules[c]
	if r == nil || r.times == 0 {
		return nil
	}
	if r.times > 0 {
		r.times--
	}
	if r.err == nil {
		return usualErrno
	}
	return r.err
}

// Calls counts the driver calls so far that can fail, Close aside. Poll, Wait
// and NextEvent count only when they have something to return.
func (h *Host) Calls() int {
	h.f.mu.Lock()
	defer h.f.unlock()
	return h.faults.total
}

// FailCall makes the n-th call from now fail once, counting from 1, with the
// errno that the device would give. Zero cancels.
//
// A failed call has no effect: what Poll, Wait or NextEvent would have returned
// stays queued. The exception is Post, which leaves its first half live.
func (h *Host) FailCall(n int) {
	h.f.mu.Lock()
	defer h.f.unlock()
	h.faults.failAt, h.faults.failed = h.faults.total+n, ""
}

// Failed names the call that [Host.FailCall] failed, or is "" if none yet.
func (h *Host) Failed() string {
	h.f.mu.Lock()
	defer h.f.unlock()
	return h.faults.failed
}

// Fail makes the next calls of a name return err, or the device's usual errno
// if that is nil. Negative times means for ever, and 0 cancels.
//
// A name is a method's. Three can be narrowed: "Modify INIT", "Modify RTR",
// "Modify RTS", "Modify ERR" and "Modify RESET"; "Bind Addr" and "Bind Window";
// "NextEvent CM" and "NextEvent Device". Any other name panics.
func (h *Host) Fail(call string, err error, times int) {
	h.f.mu.Lock()
	defer h.f.unlock()
	r := &rule{err, times}
	for _, c := range callsNamed(call) {
		h.faults.rules[c] = r
	}
}

// Count is [Host.Calls] for one of the names that [Host.Fail] takes.
func (h *Host) Count(call string) int {
	h.f.mu.Lock()
	defer h.f.unlock()
	n := 0
	for _, c := range callsNamed(call) {
		n += h.faults.counts[c]
	}
	return n
}

// Counts is [Host.Count] for each kind of call that has been made, by its narrowest name.
func (h *Host) Counts() map[string]int {
	h.f.mu.Lock()
	defer h.f.unlock()
	counts := map[string]int{}
	for c := range numCalls {
		if n := h.faults.counts[c]; n > 0 {
			counts[c.String()] = n
		}
	}
	return counts
}

// LoseConnectRequests makes the host's next n rdma_cm connection requests vanish,
// as a datagram can on RoCE and InfiniBand. Connect succeeds, and neither side ever
// gets an event. Negative n means for ever, and 0 cancels.
func (h *Host) LoseConnectRequests(n int) {
	h.f.mu.Lock()
	defer h.f.unlock()
	h.faults.requestsToLose = n
}

// BeforeDestroy has f called whenever one of the host's queue pairs is about to be
// closed. The queue pair lives on while f blocks. Nil cancels.
func (h *Host) BeforeDestroy(f func()) {
	h.f.mu.Lock()
	defer h.f.unlock()
	h.faults.beforeDestroy = f
}

// RewriteSends makes the host lie: each inline SEND arrives as what f returns for it. f is
// called under the fabric's lock. Nil cancels.
func (h *Host) RewriteSends(f func(device string, data []byte) []byte) {
	h.f.mu.Lock()
	defer h.f.unlock()
	h.faults.rewrite = f
}

func (h *Host) announceDestroy() {
	h.f.mu.Lock()
	f := h.faults.beforeDestroy
	h.f.unlock()
	if f != nil {
		f()
	}
}
