// Where experts are.

enum Tier : u32 { IN_FILE, IN_RAM, IN_SLOT, ON_PEER };

// The two fields of a `Place::word`.
INLINE Tier tier_of(u32 place) { return Tier(place >> 30); }
INLINE u64 offset_of(u32 place) { return u64(place & 0x3fffffffu) * PLACE_ALIGN_BYTES; }
